"""`denoised doctor`."""

import re

import pytest
import torch

from denoised.doctor import host
from denoised.doctor.trial import try_model
from denoised.model import checkpoints
from denoised.model.networks import fusion
from denoised.model.runtime.runner import ModelRunner
from denoised.settings import Settings
from tests.commands import call
from tests.deployment import free_port, run


def faults(result):
    return [line for line in result.stdout.splitlines() if line.startswith("FAIL")]


def test_a_sound_host_passes_with_no_network(shared, pets, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = run("doctor", pets, redis_url=shared.settings["redis_url"], precision="fp32")
    assert (result.returncode, faults(result)) == (0, []), result.stdout + result.stderr
    for expected in (
        r"Versions .* torch 2\.",
        r"Redis +version \d.*answering",
        r"Model +pets: 12×8",
        r"Network +fused fp32 on cpu, 0\.00% from fp32",
        r"Same bytes +in batches of 1, 4, 9",
        r"Speed +[\d.,]*[1-9]\S* images a second with dpmpp-sde",
        r"Peak memory +[1-9]",
    ):
        assert re.search(expected, result.stdout), result.stdout


@pytest.mark.processes
def test_each_fault_of_the_host_gets_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = call("doctor", tmp_path, redis_url=f"redis://:hunter2@127.0.0.1:{free_port()}", device="cpu")
    redis, compiler, model = faults(result)
    assert "DENOISED_REDIS_URL" in redis and "install g++" in compiler and "holds no" in model
    assert result.returncode == 1 and "hunter2" not in result.stdout + result.stderr
    [device] = faults(call("doctor", "--no-model", device="cuda:99"))
    assert "DENOISED_DEVICE=cpu" in device


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
@pytest.mark.parametrize("script", ["echo Failed to initialize NVML; exit 18", "echo 580.65"])
def test_a_gpu_that_torch_cannot_use_is_a_fault_unless_the_cpu_was_chosen(script, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [host.driver(Settings(device=device)).is_fault for device in ("auto", "cpu")] == [True, False]


def test_a_redis_that_can_lose_jobs_is_a_fault(deployment):
    for setting, value in [("appendonly", "no"), ("maxmemory-policy", "allkeys-lru")]:
        deployment.redis.config_set(setting, value)
        [fault] = faults(call("doctor", "--no-model", redis_url=deployment.settings["redis_url"]))
        assert f"set `{setting}" in fault


@pytest.mark.parametrize("subject", ["Network", "Same bytes"])
def test_a_network_that_is_wrong_is_a_fault(tiny, monkeypatch, subject):
    if subject == "Network":
        monkeypatch.setattr(fusion.SubpixelUpsample, "forward", lambda _, x, __: x.repeat(1, 1, 2, 2))
    else:
        evaluate = ModelRunner.__call__
        monkeypatch.setattr(ModelRunner, "__call__", lambda self, x, *c: evaluate(self, x, *c) + 1e-4 * len(x))
    monkeypatch.setattr("denoised.doctor.trial.TIMING_SECONDS", 0.01)
    findings = try_model(checkpoints.load(str(tiny)), torch.device("cpu"), Settings())
    assert [finding.subject for finding in findings if finding.is_fault] == [subject]
