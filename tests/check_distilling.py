"""`denoised distill`. Run by `make slow-checks`."""

import json
import shutil

import numpy as np
import pytest
from diffusers import UNet2DModel

import denoised
from denoised.errors import UserError
from denoised.model.calibration import tuning
from denoised.model.sampling import fitted
from denoised.model.sampling.quality import compare
from tests import commands, gpu


@pytest.fixture(autouse=True)
def few_seeds(monkeypatch):
    monkeypatch.setattr("denoised.model.calibration.stages.SEEDS_IF_SMALL", 16)
    monkeypatch.setattr("denoised.training.learning_network.MOST_BATCH", {"cpu": 4, "cuda": 2})


def distil(model, out, steps, call=commands.call):
    return call("distill", model, "--out", out, "--steps", steps, "--minutes", 1)


def pixels(model, **fields):
    return np.array(model.generate(n=12, seed=0, **fields))[..., None]


def test_a_distilled_model_draws_its_originals_guided_pictures_unguided(pets, tmp_path, steps_a_minute):
    steps_a_minute(60)
    result = distil(pets, out := tmp_path / "quick", 2)
    assert result.returncode == 0 and f"denoised serve --model {out}" in result.stdout, result.stderr
    assert out.stat().st_mode == pets.stat().st_mode
    original, student = denoised.load(pets), denoised.load(out)
    [image] = student.generate(label="chèvre")
    request = json.loads(image.info["denoised"])["request"]
    assert (request["sampler"], request["steps"], request.get("guidance")) == ("fitted", 2, None)
    with pytest.raises(UserError, match="must be 1"):
        student.generate(guidance=2)
    assert student.edit(image, strength=0.3)[0].size == image.size
    assert UNet2DModel.from_pretrained(out / "unet").config.num_class_embeds == 3

    # The same table around the original's weights shows what tuning the weights has added.
    untuned = shutil.copytree(pets, tmp_path / "untuned")
    calibration = json.loads((out / fitted.FILE_NAME).read_text())
    calibration["fingerprint"] = original._pipeline.checkpoint.fingerprint
    (untuned / fitted.FILE_NAME).write_text(json.dumps(calibration))
    reference = pixels(original, sampler="unipc", steps=30)
    before = compare(pixels(denoised.load(untuned), sampler="fitted", steps=2, guidance=1), reference)
    assert compare(pixels(student), reference).fidelity > before.fidelity + 0.3

    for command in (["calibrate", out], ["distill", out, "--out", tmp_path / "again"]):
        refused = commands.call(*command)
        assert refused.returncode == 2 and "original" in refused.stderr


def test_an_interrupted_run_on_a_gpu_goes_on_from_its_weights(tiny, tmp_path, steps_a_minute, monkeypatch):
    weights, original = [], tuning.Tuner._step

    def step(tuner, share_done):
        weights.append(tuner._network.unet.conv_out.weight.detach().sum().item())
        if len(weights) == 4:
            raise KeyboardInterrupt
        original(tuner, share_done)

    steps_a_minute(3)
    monkeypatch.setattr(tuning.Tuner, "_step", step)
    out = tmp_path / "quick"
    assert distil(tiny, out, 1, gpu.call).returncode != 0
    assert not any(out.iterdir())
    monkeypatch.delattr("denoised.model.calibration.stages.Fitter")
    result = distil(tiny, out, 1, gpu.call)
    assert result.returncode == 0, result.stderr
    assert weights[4] == weights[3] != weights[0]
    assert denoised.load(out).card.defaults.steps == 1


def test_what_cannot_be_distilled_is_refused_and_nothing_is_written(tiny, latent, tmp_path, monkeypatch):
    assert "latent or NCSN++ model is not implemented" in distil(latent, tmp_path / "out", 4).stderr
    assert "is not empty" in distil(tiny, tiny, 4).stderr
    monkeypatch.setattr("denoised.model.loading.flow_is_safe", lambda pipeline: False)
    assert "train it for longer" in distil(tiny, tmp_path / "out", 4).stderr
    assert not any((tmp_path / "out").iterdir())
