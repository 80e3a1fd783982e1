"""Training and evaluating on a GPU. Run by `make slow-checks`."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from tests import gpu
from tests.gpu import succeed
from tests.simulated_cuda import Machine

SMALL = ["--width", 8, "--seed", 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "noise.npz"
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 12), dtype=np.uint8)
    np.savez(path, images=images, labels=np.array(["cat", "chèvre"] * 16))
    return path


def state_of(folder):
    return safetensors.torch.load_file(folder / "training/state.safetensors")


@pytest.mark.parametrize("width", [8, 32] if gpu.IS_REAL else [8])  # From 32 it is compiled.
def test_training_resumes_exactly(data, tmp_path, width):
    def train(name, steps):
        flags = ["--steps", steps, "--batch", 24, "--width", width, "--seed", 1]
        return succeed("train", data, "--out", tmp_path / name, *flags).stderr

    announced = train("unbroken", 6)
    assert "on cuda:0" in announced and "precision bf16" in announced and "uncompiled" not in announced
    train("broken", 3)
    assert "resuming at step 3" in train("broken", 6)
    torch.testing.assert_close(state_of(tmp_path / "broken"), state_of(tmp_path / "unbroken"), rtol=0, atol=0)


@gpu.simulated_only
@pytest.mark.parametrize(
    ("fault", "warning"), [(None, None), ("error", "ptxas is missing"), ("lost gradient", "gradients are wrong")]
)
def test_training_is_compiled_unless_that_fails_or_gives_wrong_gradients(data, tmp_path, monkeypatch, fault, warning):
    monkeypatch.setattr("denoised.model.runtime.compiler.can_compile_in_process", lambda device: True)
    if fault == "lost gradient":
        monkeypatch.setattr("denoised.model.networks.fusion._Stored.backward", lambda _, gradient: 0 * gradient)
    machine = Machine(compile_error="ptxas is missing" if fault == "error" else None)
    log = succeed("train", data, "--out", tmp_path, "--steps", 1, "--batch", 2, "--width", 32, machine=machine).stderr
    assert json.loads((tmp_path / "training/plan.json").read_text())["compiled"] == (not fault)
    assert warning in log if fault else "uncompiled" not in log


@gpu.simulated_only
def test_training_in_bf16_goes_on_in_fp32_on_a_card_without_it(data, tmp_path):
    """The simulator takes any product in bf16 on this card as a breach."""
    arguments = ["train", data, "--out", tmp_path, "--steps", 2, "--precision", "bf16", *SMALL]
    assert "goes on in fp32" in succeed(*arguments, machine=Machine(cards=("7.5",))).stderr


def test_an_sde_trains_in_fp32_and_its_flow_is_evaluated(data, tmp_path):
    succeed("train", data, "--out", tmp_path, "--steps", 2, "--process", "vp-sde", "--precision", "fp32", *SMALL)
    result = json.loads(succeed("evaluate", tmp_path, data, "--images", 2, "--samples", 0, "--json").stdout)
    assert 7.9 < result["likelihood"]["bits_per_dimension"][0] < 10  # The data's own entropy is 8 bits.


@gpu.simulated_only
def test_the_default_batch_comes_from_the_free_memory(data, tmp_path):
    arguments, small = ["train", data, "--size", 32, *SMALL, "--out"], Machine(memory=40_000_000)
    lowered = succeed(*arguments, tmp_path / "a", "--steps=2", machine=small)
    assert "room for a batch of 8, not the usual 128" in lowered.stderr
    # A batch that was asked for, or that a run began with, needs no headroom.
    succeed(*arguments, tmp_path / "b", "--steps=2", "--batch=16", machine=small)
    refused = gpu.call(*arguments, tmp_path / "b", "--steps=3", machine=Machine(memory=20_000_000))
    assert refused.returncode == 2 and "a batch of 16 at 32×32 needs over" in refused.stderr


def test_evaluating_gives_the_likelihood_that_the_cpu_does(pets, data, tmp_path):
    arguments = ["evaluate", pets, data, "--images", 2, "--steps", 2, "--json", "--samples"]
    on_gpu = json.loads(succeed(*arguments, 20, cwd=tmp_path).stdout)
    on_cpu = json.loads(succeed(*arguments, 0, device="cpu").stdout)
    assert on_gpu["likelihood"]["bits_per_dimension"] == pytest.approx(on_cpu["likelihood"]["bits_per_dimension"], 1e-3)
    assert on_gpu["quality"]["samples"] == 20 and on_gpu["quality"]["dinov2_frechet"] > 0
