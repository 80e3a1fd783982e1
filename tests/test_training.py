"""`denoised train`, and on to a served, calibrated and evaluated model."""

import json
import math
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import DDPMPipeline
from torch.utils._python_dispatch import TorchDispatchMode

from denoised.data.dataset import Dataset
from denoised.model import checkpoints
from denoised.model.networks.denoiser import plain
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import fitted
from denoised.model.sampling.samplers import general_table
from denoised.pictures import png
from denoised.training import footprint
from denoised.training.muon import Muon
from denoised.training.plan import Flags, make_plan
from denoised.training.run_folder import STATE_FORMAT
from denoised.training.trainer import Trainer
from tests import models
from tests.commands import call
from tests.deployment import DENOISED, Deployment, environment, free_port
from tests.simulated_cuda import simulate

CPU = torch.device("cpu")
SMALL = ["--width", 8, "--batch", 8, "--seed", 1, "--precision", "fp32"]
SAVING_EVERY_STEP = [
    sys.executable,
    "-c",
    "import denoised.training.run as r; r.SAVE_SECONDS = 0; import denoised.__main__",
]
LABELS = np.arange(64) % 2
SHADES = (LABELS * 0.6 + 0.2)[:, None, None] + np.random.default_rng(0).normal(0, 0.02, (64, 8, 8))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Dark and light squares, as floats."""
    path = tmp_path_factory.mktemp("data") / "shades.npz"
    np.savez(path, images=SHADES, labels=np.array(["dark", "light"])[LABELS])
    return path


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "shades"
    result = call("train", data, "--out", folder, "--steps", 300, *SMALL)
    assert result.returncode == 0, result.stderr
    assert "seed 1" in result.stderr and "is black" in result.stderr
    return folder


def trainer_for(base=None, classes=("dark", "light"), device=CPU, **flags):
    pixels = png.quantise(SHADES[..., None], 8).repeat(base.shape[0] if base else 1, axis=3)
    dataset = Dataset(pixels, LABELS * bool(classes), classes, None, "")
    plan = make_plan(Flags(**{"batch": 8, "seed": 1, "precision": "fp32"} | flags), dataset, device, base)
    return Trainer(plan, dataset, device, base)


@pytest.mark.parametrize(
    ("process", "prediction"), [("ddpm", "epsilon"), ("ncsn", None), ("vp-sde", None), ("ve-sde", None)]
)
@pytest.mark.lengthy
def test_each_process_learns_its_classes(process, prediction, tmp_path):
    trainer = trainer_for(process=process, prediction=prediction, width=8)
    for _ in range(250):
        trainer.step()
    checkpoints.save(trainer.checkpoint, tmp_path)
    model = checkpoints.load(str(tmp_path))
    assert model.schedule == trainer.plan.schedule
    pipeline = Pipeline.untuned(model)
    recipe = pipeline.recipe(general_table(model.schedule, model.metadata.sampler, 25))
    shades = next(pipeline.denoise(recipe, range(16))).mean(dim=(1, 2, 3))
    assert shades[::2].median() < -0.3 and shades[1::2].median() > 0.3


def test_the_result_is_served_in_sixteen_bits_and_calibrates(trained, deployment):
    assert (trained / "loss.png").exists() and (trained / "samples/0000300.png").exists()
    result = call("calibrate", trained, "--steps", 4, "--images", 32)
    assert "unipc" in result.stdout, result.stderr
    call("calibrate", trained, "--steps", 2, "--images", 16).check_returncode()
    _, fit = fitted.history(checkpoints.load(str(trained)))[0].fits.values()  # The first is kept.
    assert fit.quality.fidelity > fit.general.fidelity + 3
    deployment.start_worker(trained)
    client = deployment.start_api().client
    for fields in ({"sampler": "fitted", "steps": 4}, {"sampler": "ddpm", "steps": 50}):
        dark, light = (png.decode(client.draw(label=label, seed=1, **fields)[0]) for label in ("dark", "light"))
        assert dark.dtype == np.uint16 and dark.mean() < 20_000 and light.mean() > 45_000


@torch.no_grad()
def bound_terms(folder):
    """Bits per dimension by equation 5 of Ho et al. 2020, with diffusers' network at every timestep."""
    pipeline = DDPMPipeline.from_pretrained(folder)
    black, white = checkpoints.load(str(folder)).metadata.value_range
    pictures = torch.tensor(2 * (SHADES[:, None] - black) / (white - black) - 1)
    kept = pipeline.scheduler.alphas_cumprod.double().view(-1, 1, 1, 1)
    generator = torch.Generator().manual_seed(0)

    def squared_error(timesteps):
        chosen = torch.randint(len(pictures), timesteps.shape, generator=generator)
        x0, a, s = pictures[chosen], kept[timesteps].sqrt(), (1 - kept[timesteps]).sqrt()
        x = a * x0 + s * torch.randn(x0.shape, generator=generator)
        v = pipeline.unet(x.float(), timesteps, torch.tensor(LABELS)[chosen]).sample
        return ((a * x - s * v).clamp(-1, 1) - x0).square().mean(dim=(1, 2, 3))

    signal_to_noise = (kept / (1 - kept)).flatten()
    steps = (-signal_to_noise.diff() * squared_error(torch.arange(1, len(kept)))).sum() / 2
    # The last step takes the better of the paper's two variances, for one bit a picture. A bin is far narrower.
    variances = (1 - kept[0]) * torch.tensor([1, (1 - kept[1] / kept[0]) / (1 - kept[1])])
    first_error, bin_width = squared_error(torch.zeros(64, dtype=torch.long)).mean(), 2 / 65535
    surprise = (first_error / variances + (2 * math.pi * variances).log()).min() / 2
    reconstruction = surprise - math.log(bin_width) + math.log(2) / pictures[0].numel()
    prior = (kept[-1] * (pictures.square().mean() - 1) - (1 - kept[-1]).log()) / 2
    terms = {"prior": prior, "steps": steps, "reconstruction": reconstruction}
    return {name: float(nats) / math.log(2) for name, nats in terms.items()}


def test_evaluating(trained, data, tmp_path):
    def evaluate(data, images):
        result = call("evaluate", trained, data, "--samples", 20, "--images", images, "--json", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout).values()

    likelihood, quality = evaluate(data, images=32)
    (total, _), terms = likelihood["bits_per_dimension"], {name: v for name, (v, _) in likelihood["terms"].items()}
    expected = bound_terms(trained)
    assert terms == pytest.approx(expected, abs=0.25)  # Both are estimates from random noise.
    assert total == pytest.approx(sum(terms.values()))
    assert 11 < total < 18  # The noise alone has an entropy of 12.8 bits.
    assert png.decode((tmp_path / "nearest.png").read_bytes()).shape == (16 * 8, 6 * 8, 1)

    stripes = np.where(np.arange(8) % 4 < 2, SHADES[0:40:2], SHADES[1:40:2])  # The same values, otherwise arranged.
    np.savez(tmp_path / "stripes.npz", images=stripes)
    _, unlike = evaluate(tmp_path / "stripes.npz", images=0)
    assert (quality["samples"], quality["real_pictures"]) == (20, 64)
    assert 0 < quality["dinov2_frechet"] < unlike["dinov2_frechet"] / 2
    assert quality["dinov2_kid"][0] < unlike["dinov2_kid"][0] / 2


def state_of(folder):
    return safetensors.torch.load_file(folder / "training/state.safetensors")


@pytest.mark.processes
def test_an_interrupted_run_resumes_to_the_same_result(trained, data, tmp_path):
    arguments = ["train", data, "--out", tmp_path / "run", *SMALL, "--steps"]
    assert call(*arguments, 20).returncode == 0
    with Deployment(tmp_path) as deployment:
        process = deployment.spawn([*SAVING_EVERY_STEP, *arguments, 300])  # So that the kill is likely to hit a save.
        deployment.await_log(process, "resuming at step 20")
        deployment.await_log(process, "step 23, loss")
        process.kill()
        process.wait()
        saved_steps = len(state_of(tmp_path / "run")["losses"])
        process = deployment.spawn([*DENOISED, *arguments, 300])
        deployment.await_log(process, f"resuming at step {saved_steps}")
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert 23 <= saved_steps < len(state_of(tmp_path / "run")["losses"]) < 300
    assert "began with --seed 1, not --seed 2" in call("train", data, "--out", tmp_path / "run", "--seed", 2).stderr
    assert call("train", data, "--out", tmp_path / "run", "--steps", 300).returncode == 0
    assert checkpoints.load(str(tmp_path / "run")).fingerprint == checkpoints.load(str(trained)).fingerprint


def test_a_folder_that_holds_something_else_is_left_alone(data, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "holds something other" in call("train", data, "--out", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_model_without_its_training_state_is_left_alone(trained, data, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "training/state.safetensors").write_bytes(b"cut short")
    assert "is damaged" in call("train", data, "--out", folder).stderr
    (folder / "training/state.safetensors").unlink()
    assert "--init" in call("train", data, "--out", folder, "--steps", 1).stderr
    assert checkpoints.load(str(folder)).fingerprint == checkpoints.load(str(trained)).fingerprint


def test_going_on_keeps_edits_to_the_notes_and_needs_the_same_data(trained, data, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "denoised.json").write_text('{"classes": ["night", "day"]}')
    (draft := folder / "training/.state.safetensors.1.draft").write_text("left by a kill")
    np.save(tmp_path / "other.npy", SHADES[:9])
    assert "not the data" in call("train", tmp_path / "other.npy", "--out", folder, "--steps", 301).stderr
    call("train", data, "--out", folder, "--steps", 301).check_returncode()
    before, after = (checkpoints.load(str(place)) for place in (trained, folder))
    assert not torch.equal(after.unet.conv_out.weight, before.unet.conv_out.weight)
    assert after.classes == ("night", "day") and not draft.exists()


def test_a_timed_run_at_another_size_from_another_model(trained, data, tmp_path):
    call("train", data, "--out", tmp_path, "--init", trained, "--size", 12, "--minutes", 0.02).check_returncode()
    model = checkpoints.load(str(tmp_path))
    assert (model.shape, model.classes) == ((1, 12, 12), ("dark", "light"))


@pytest.mark.lengthy
def test_minutes_stop_a_run_and_count_over_resumes(data, tmp_path):
    state, far_off = tmp_path / "training/state.safetensors", 5000  # The step at which a run that ignored them ends.

    def train(minutes):
        result = call("train", data, "--out", tmp_path, *SMALL, "--steps", far_off, "--minutes", minutes)
        assert result.returncode == 0, result.stderr
        with safetensors.safe_open(state, "pt") as saved:
            return len(saved.get_tensor("losses")), float(saved.metadata()["seconds"]), result.stderr

    steps, seconds, _ = train(0.01)
    assert 0 < steps < far_off and seconds >= 0.6
    same_steps, _, log = train(0.01)
    assert same_steps == steps and f"already at step {steps}" in log

    safetensors.torch.save_file(state_of(tmp_path), state, {"format": STATE_FORMAT, "seconds": "3600"})
    more_steps, seconds, log = train(60.02)
    assert f"resuming at step {steps}" in log and more_steps < far_off and seconds >= 3601.2


@pytest.mark.parametrize(("flip", "sides"), [(None, {-1}), (True, {-1, 1})])
def test_pictures_are_flipped_only_on_request(flip, sides):
    pixels = np.zeros((64, 8, 8, 1), np.uint8)
    pixels[:, :, 4:] = 255
    dataset = Dataset(pixels, 0 * LABELS, (), None, "")
    trainer = Trainer(make_plan(Flags(flip=flip, seed=1, width=8), dataset, CPU, None), dataset, CPU, None)
    assert set(trainer._batch(1)[0][:, 0, 0, 0].tolist()) == sides


def test_work_that_cannot_end_well_is_refused_at_once(trained, data, tmp_path):
    (tmp_path / "file").touch()
    assert "lower --batch" in call("train", data, "--out", tmp_path / "run", "--batch", 10**10).stderr
    assert "cannot write" in call("calibrate", trained, "--out", tmp_path / "file/tables.json").stderr
    assert "cannot write" in call("evaluate", trained, data, "--sheet", tmp_path / "file/sheet.png").stderr


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, arguments)]
    variables = environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.processes
def test_the_default_batch_fits_the_process_with_least_memory(data, tmp_path):
    needs = footprint.measure(trainer_for(width=8).plan.architecture, CPU, bf16=False, compiled=False)
    room_for_five = int(needs.least(5) * footprint.HEADROOM)
    (script := tmp_path / "cramped.py").write_text(
        "import os, types, psutil\n"
        "if os.environ['RANK'] == '1':\n"
        f"    psutil.virtual_memory = lambda: types.SimpleNamespace(available={3 * room_for_five})\n"
        "import denoised.__main__\n"
    )
    arguments = ["--out", tmp_path / "run", "--steps=2", "--width=8", "--precision=fp32"]
    torchrun(3, script, "train", data, *arguments)
    assert json.loads((tmp_path / "run/training/plan.json").read_text())["wishes"]["batch"] == 3 * 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("batch", [32, 256])
@pytest.mark.lengthy
def test_the_measured_footprint_brackets_the_memory_of_real_steps(precision, batch):
    gpu = torch.device("cuda", 0)
    with simulate():
        trainer = trainer_for(device=gpu, width=16, batch=batch, precision=precision)
        trainer.step()
        trainer.step()
        peak = torch.cuda.max_memory_allocated()
        least = footprint.measure(trainer.plan.architecture, gpu, precision == "bf16", compiled=False).least(batch)
    assert least < peak < least * footprint.HEADROOM


@pytest.mark.parametrize("shape", [(16, 72), (40, 24), (32, 32)])
def test_muon_has_the_bits_of_torchs_in_bf16_and_its_direction_in_fp32(shape):
    theirs, narrow, wide = (torch.zeros(shape) for _ in range(3))
    oracle = torch.optim.Muon([theirs], lr=0.003, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    ours = Muon([narrow], torch.bfloat16), Muon([wide], torch.float32)
    for gradient in torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)):
        theirs.grad = narrow.grad = wide.grad = gradient
        oracle.step()
        for muon in ours:
            muon.step(0.003)
    assert torch.equal(narrow, theirs) and (wide - theirs).norm() < 0.05 * theirs.norm()
    torch.testing.assert_close(ours[0].state[narrow], oracle.state[theirs], rtol=0, atol=0)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_computes_in_bf16_only_if_it_has_the_instructions(has_bf16, monkeypatch):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.update(argument.dtype for argument in args if isinstance(argument, torch.Tensor))
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": has_bf16})
    trainer = trainer_for(width=8, precision="bf16")
    with Watch():
        trainer.step()
    assert (torch.bfloat16 in seen) == has_bf16


@pytest.mark.processes
def test_two_processes_train_as_one_and_diffusers_loads_the_result(data, tmp_path):
    arguments = ["train", str(data), *map(str, SMALL), "--no-classes", "--out"]
    for length in ("--steps=5", "--steps=10"):
        result = torchrun(2, "-m", "denoised", *arguments, tmp_path / "two", length)
    assert "resuming at step 5" in result.stderr
    assert (tmp_path / "two/samples/0000005.png").exists()
    call(*arguments, tmp_path / "one", "--steps=10").check_returncode()
    one, two = (state_of(tmp_path / name)["weight/conv_out.weight"] for name in ("one", "two"))
    assert one.abs().max() > 1e-4 and torch.allclose(one, two, atol=1e-5)

    theirs = DDPMPipeline.from_pretrained(tmp_path / "two")
    ours, x = checkpoints.load(str(tmp_path / "two")), torch.randn(1, 1, 8, 8)
    assert theirs.scheduler.config.prediction_type == "v_prediction"
    assert theirs.scheduler.config.beta_schedule == "squaredcos_cap_v2"
    assert torch.allclose(theirs.unet(x, 500).sample, plain(ours.unet)(x, [500], [0]), atol=1e-5)


@pytest.mark.lengthy
def test_fine_tuning_starts_from_any_model(tmp_path):
    models.save(tmp_path, {"out_channels": 6}, {"variance_type": "learned_range"})
    base, x = checkpoints.load(str(tmp_path)), torch.randn(1, 3, 8, 8)
    trainer = trainer_for(base, learning_rate=3e-3)
    assert torch.allclose(plain(trainer.average)(x, [9], [1]), plain(base.unet)(x, [9], [0]), atol=1e-5)
    for _ in range(100):
        trainer.step()
    assert np.mean(trainer.losses[-10:]) < np.mean(trainer.losses[:10]) / 2
    assert not torch.equal(trainer.unet.conv_out.weight[3:], base.unet.conv_out.weight[3:])
