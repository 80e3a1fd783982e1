"""Serving and the library on a GPU. Every feature that draws on a device belongs here."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import denoised
from denoised.jobs.request import FITTED
from denoised.model.runtime import runner
from denoised.model.sampling.quality import compare
from denoised.model.sampling.samplers import SAMPLERS
from denoised.pictures import png
from tests import gpu, models, text_models
from tests.forking import ForkingDeployment
from tests.gpu import succeed
from tests.pictures import file_of, pixels
from tests.simulated_cuda import BREACH, Machine

pytestmark = pytest.mark.lengthy

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def calibrated(pets, tmp_path_factory):
    folder = shutil.copytree(pets, tmp_path_factory.mktemp("calibrated") / "pets")
    succeed("calibrate", folder, "--steps", 3, "--images", 16)
    return folder


class Service:
    """Both models, in one worker on the GPU."""

    def __init__(self, deployment, *models):
        self.deployment, self.models = deployment, [f"--model={model}" for model in models]
        deployment.start_redis()
        self.start_worker()
        self.client = deployment.start_api().client

    def start_worker(self):
        self.worker = gpu.spawn(self.deployment, "worker", *self.models)
        self.deployment.await_log(self.worker, "is serving")

    def evaluations(self):
        return float(self.deployment.redis.hget("denoised:counters", "evaluations"))


@pytest.fixture(scope="module")
def shared_service(tiny, calibrated, tmp_path_factory):
    with ForkingDeployment(tmp_path_factory.mktemp("gpu"), default_model="tiny") as deployment:
        yield Service(deployment, tiny, calibrated)


@pytest.fixture
def service(shared_service):
    yield shared_service
    assert BREACH not in shared_service.deployment.logs()


def test_the_worker_uses_graphs_and_its_pictures_say_so(service):
    assert "pets on cuda:0: fused bf16" in service.worker.log.read_text()
    made = png.provenance(service.client.draw(steps=2)[0])
    assert (made["device"], made["precision"]) == ("cuda", "bf16")


@pytest.mark.parametrize("sampler", [*SAMPLERS, FITTED])
def test_every_sampler_draws_a_seed_alike_alone_and_in_a_batch(service, sampler):
    card = next(card for card in service.client.get("/v1/models").json()["models"] if card["name"] == "pets")
    fields = {"model": "pets", "sampler": sampler, "steps": max(card["steps"][sampler]["min"], 3)}
    together, alone = service.client.submit(seed=4, n=3, **fields), service.client.submit(seed=6, **fields)
    first, _, third = service.client.pictures(together)
    assert [third] == service.client.pictures(alone)
    assert (pixels(first) != pixels(third)).any()


def test_guidance_draws_what_the_cpu_does(service, client):
    fields = {"model": "pets", "sampler": "ddpm", "steps": 5, "seed": 1, "n": 4, "label": "cat"}
    on_gpu, on_cpu, unguided = (
        np.array([pixels(picture) for picture in api.draw(guidance=guidance, **fields)])
        for api, guidance in [(service.client, 8), (client, 8), (client, 1)]
    )
    assert abs(on_gpu - on_cpu).mean() < abs(on_gpu - unguided).mean() / 3


def test_edits_with_and_without_a_mask(service):
    def edit(**files):
        fields = {"seed": 1, "steps": 4}
        response = service.client.post("/v1/edit", files={"image": file_of(PICTURE), **files}, data=fields)
        return pixels(service.client.pictures(response.json())[0])

    left = np.tile(np.arange(8) < 3, (8, 1))
    whole, masked = edit(), edit(mask=file_of(left))
    assert (whole != PICTURE).mean() > 0.9 and (masked != PICTURE)[left].mean() > 0.9
    assert (masked == PICTURE)[~left].all()


def test_a_job_shows_previews_and_resumes_after_sigterm_to_the_same_bytes(service):
    client, fields = service.client, {"sampler": "dpmpp-sde", "steps": 300, "seed": 3, "n": 2}
    undisturbed = client.draw(**fields)
    before = service.evaluations()
    job = client.running(client.submit(**fields))
    assert pixels(client.get(job["urls"]["preview"]).content).std() > 0
    service.worker.terminate()
    assert service.worker.wait(30) == 0
    halted = client.job(job)
    service.start_worker()
    assert halted["status"] == "queued" and 0 < halted["progress"]["done"] < halted["progress"]["total"]
    assert client.pictures(job) == undisturbed
    assert service.evaluations() - before == halted["progress"]["total"]  # No step was taken twice.


def test_a_latent_model_draws_previews_and_edits(latent):
    picture, left = PICTURE.repeat(2, 0).repeat(2, 1), np.tile(np.arange(16) < 5, (16, 1))
    with gpu.present():
        model = denoised.load(latent)
        assert "cuda:0" in repr(model)
        [preview], *_, [alone] = model.trajectory(seed=2, steps=3)
        together = model.generate(n=3, seed=0, steps=3)
        [masked] = model.edit(file_of(picture), file_of(left), steps=2)
    assert preview.size == (16, 16) and alone.tobytes() == together[2].tobytes()
    assert (np.asarray(masked) == picture)[~left].all()


@pytest.mark.parametrize("family", ["inpainting", "sdxl"])
def test_a_text_model_draws_and_edits_at_its_own_size_and_another(tmp_path, family):
    text_models.save(tmp_path, family, checked=True)
    left = np.tile(np.arange(8) < 3, (8, 1))
    with gpu.present():
        model = denoised.load(tmp_path)
        assert "bf16 on cuda:0" in repr(model)
        for width in (16, 24):
            fields = {"prompt": "a fox", "steps": 2, "width": width}
            assert model.generate(seed=1, **fields)[0].tobytes() == model.generate(n=2, seed=0, **fields)[1].tobytes()
        [masked] = model.edit(file_of(PICTURE), file_of(left), prompt="a fox", steps=2, resample=1, width=8, height=8)
    assert (np.asarray(masked) == PICTURE)[~left].all()


def test_ncsnpp_runs_in_a_graph(tmp_path):
    models.save_ncsnpp(tmp_path)
    with gpu.present():
        model = denoised.load(tmp_path)
        assert model.generate(seed=1, steps=3)[0].tobytes() == model.generate(n=2, seed=0, steps=3)[1].tobytes()
        assert "bf16 on cuda:0" in repr(model)


def test_the_library_gives_the_workers_pixels(service, calibrated):
    served = service.client.draw(model="pets", n=2, seed=1, steps=3)
    with gpu.present():
        model = denoised.load(calibrated)
        assert "cuda:0" in repr(model)
        *_, last = model.trajectory(n=2, seed=1, steps=3)
        drawn = model.generate(n=2, seed=1, steps=3)
        [own] = model.generate(noise=torch.ones(model.noise_shape, device="cuda"), steps=3)
        [kept] = model.edit(drawn[0], Image.new("L", (12, 8), 255), strength=0)
    assert [png.file_of(image) for image in drawn + last] == served * 2
    assert own.size == (12, 8) and kept.tobytes() == drawn[0].tobytes()


@pytest.mark.processes  # The real compiler starts some.
def test_the_compiled_form_agrees_with_the_cpu_and_a_row_with_itself(pets, monkeypatch, caplog):
    fields = {"sampler": "ddpm", "steps": 5}
    on_cpu = denoised.load(pets, device="cpu", precision="fp32").generate(n=8, seed=0, **fields)
    monkeypatch.setattr(runner, "COMPILE_FROM_FLOP", 0)
    monkeypatch.setattr(runner.compiler, "can_compile_in_process", lambda device: True)
    with gpu.present():
        model = denoised.load(pets)
        assert "compiling for this GPU" in caplog.text and "not using" not in caplog.text
        together, [alone] = model.generate(n=70, seed=0, **fields), model.generate(seed=69, **fields)
    assert together[69].tobytes() == alone.tobytes()
    assert compare(np.array(together[:8])[..., None], np.array(on_cpu)[..., None]).fidelity > 30


@pytest.mark.processes
def test_the_doctor_tries_the_gpu(calibrated, monkeypatch):
    monkeypatch.setattr("denoised.doctor.trial.TIMING_SECONDS", 0.01)
    report = succeed("doctor", calibrated).stdout
    assert "fused bf16 on cuda:0" in report and "MB on cuda:0" in report and "FAIL" not in report


@gpu.simulated_only
@pytest.mark.processes
def test_the_doctor_names_a_driver_that_is_too_old(calibrated):
    result = gpu.call("doctor", calibrated, machine=Machine(driver="12.4"))
    assert result.returncode == 1 and "install NVIDIA driver 580" in result.stdout
