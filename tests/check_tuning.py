"""`denoised calibrate --minutes`: tuning a table by gradient. Run by `make slow-checks`."""

import json
import shutil

import numpy as np
import pytest
import torch

import denoised
from denoised.model import checkpoints
from denoised.model.calibration import tuning
from denoised.model.networks.denoiser import Adjusted, Adjustment, columns_of
from denoised.model.networks.fusion import fused
from denoised.model.sampling.fitted import Calibration
from tests import commands, gpu, models

TUNE = ["--steps", 2, "--images", 16, "--minutes", 1]


def calibrate(folder, *flags, call=commands.call):
    result = call("calibrate", folder, *flags)
    assert result.returncode == 0, result.stderr
    return Calibration.model_validate_json((folder / "calibration.json").read_bytes())


def test_tuning_improves_a_table_which_is_then_served_beside_the_one_it_replaces(pets, tmp_path, steps_a_minute):
    folder = shutil.copytree(pets, tmp_path / "pets")
    plain = calibrate(folder, *TUNE[:4]).fits[2]
    general, fitted = {"n": 3, "seed": 1, "sampler": "ddpm", "steps": 3}, {"sampler": "fitted", "steps": 2}
    before = [np.array(denoised.load(folder).generate(**request)) for request in (general, general | fitted)]

    steps_a_minute(50)
    tuned = calibrate(folder, *TUNE).fits[2]
    assert tuned.quality.fidelity > plain.quality.fidelity + 0.3 and tuned.timesteps == plain.timesteps
    assert not any((tmp_path / "cache/tuning").iterdir())

    assert calibrate(folder, *TUNE[:4]).fits[2] == tuned  # A plain fit does not undo it.

    model = denoised.load(folder)
    *_, last = model.generate(**general | fitted)
    assert json.loads(last.info["denoised"])["request"]["table"] == tuned.id
    assert last.tobytes() == model.generate(seed=3, **fitted)[0].tobytes() != before[1][2].tobytes()
    assert (np.array(model.generate(**general)) == before[0]).all()
    assert (np.array(model.generate(**general | fitted, table=plain.id)) == before[1]).all()


def test_an_interrupted_tuning_goes_on_where_it_was_saved(tiny, tmp_path, steps_a_minute, monkeypatch):
    folder, taken, original = shutil.copytree(tiny, tmp_path / "tiny"), [], tuning.Tuner._step

    def step(tuner, share_done):
        taken.append(share_done)
        if len(taken) == 9:
            raise KeyboardInterrupt
        original(tuner, share_done)

    steps_a_minute(10)
    monkeypatch.setattr(tuning.Tuner, "_step", step)
    assert commands.call("calibrate", folder, *TUNE).returncode != 0
    assert not (folder / "calibration.json").exists()
    monkeypatch.delattr("denoised.model.calibration.stages.Fitter")  # The fit is not made again.
    assert list(calibrate(folder, *TUNE).fits) == [2]
    assert taken[8:] == pytest.approx([0.7, 0.6, 0.6, 0.7, 0.8, 0.9])


def test_a_table_that_tuning_makes_worse_is_kept(tiny, tmp_path, steps_a_minute, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    plain = calibrate(folder, *TUNE[:4]).fits[2]
    steps_a_minute(3)
    monkeypatch.setattr("denoised.model.calibration.student.MIX_RATE", 10)
    assert calibrate(folder, *TUNE).fits[2] == plain


def test_ncsnpp_is_tuned_on_a_gpu(tmp_path, steps_a_minute):
    models.save_ncsnpp(tmp_path / "model")
    steps_a_minute(1)
    assert list(calibrate(tmp_path / "model", *TUNE, call=gpu.call).fits) == [2]


@pytest.mark.parametrize("for_compiler", [False, True])
@torch.no_grad()
def test_every_form_heeds_an_adjustment(pets, for_compiler):
    unet = checkpoints.load(str(pets)).unet
    unet.modulate_norms()
    torch.manual_seed(0)
    x, usual = torch.randn(1, 1, 8, 12), columns_of(unet, [500], [1])
    added = torch.cat([torch.zeros(unet.time_columns), 0.2 * torch.randn(unet.norm_columns)])
    adjusted = columns_of(unet, [500], [Adjusted(1, Adjustment(added))])
    assert (unet(x, adjusted) - unet(x, usual)).abs().mean() > 0.01
    torch.testing.assert_close(fused(unet, x.dtype, for_compiler)(x, adjusted), unet(x, adjusted), atol=1e-4, rtol=1e-4)
