"""The real checkpoint, compiled and served, and a network of full size. Run by `make slow-checks`."""

import pytest
import torch
from diffusers import DDIMPipeline

from denoised.model import checkpoints
from denoised.model.loading import pipeline_for, runner_for
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling.quality import compare
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.settings import DEFAULT_MODEL, Settings
from tests import models
from tests.pictures import pixels
from tests.test_oracle import assert_same_picture, distance, seeded

CPU = torch.device("cpu")


def draw(tuned, sampler, steps, seeds):
    pipeline = pipeline_for(tuned)
    return pipeline.draw(pipeline.recipe(pipeline.samplers.table(sampler, steps)), seeds).pixels


@pytest.fixture(scope="module")
def tuned(real):
    return runner_for(real, CPU, Settings())


def test_the_compiled_network_gives_a_row_the_same_bits_in_any_batch(tuned):
    assert (tuned.form, torch.get_num_threads()) == ("compiled", 2)
    x, timesteps = torch.randn(11, 3, 32, 32), range(0, 990, 90)
    together = tuned(x, timesteps, [0] * 11)
    for rows in (1, 2, 5):
        assert torch.equal(tuned(x[-rows:], timesteps[-rows:], [0] * rows), together[-rows:])


def test_the_default_samplers_follow_the_exact_solution(tuned):
    reference = draw(tuned, "dpmpp", 60, range(8))
    assert compare(draw(tuned, "fitted", 4, range(8)), reference).fidelity > 32
    assert compare(draw(tuned, "fitted", 6, range(8)), reference).fidelity > 34
    assert compare(draw(tuned, "unipc", 15, range(8)), reference).fidelity > 39


def test_every_sampler_gives_a_picture_and_never_noise(tuned):
    defaults = {name: steps.default for name, steps in SamplerSet(tuned.checkpoint).step_ranges.items()}
    cases = [*(defaults | {"ddpm": 10}).items(), ("ddpm", 1), ("ddim", 7), ("unipc", 1), ("dpmpp", 2)]
    for sampler, steps in cases:
        [picture] = draw(tuned, sampler, steps, [3]).astype(float)
        # Neighbouring pixels differ by about 1.1 deviations in noise, and by 0.3 or so in a photograph.
        assert abs(picture[:, 1:] - picture[:, :-1]).mean() < min(0.6 * picture.std(), 30), (sampler, steps)


def test_the_real_model_over_http(tuned, deployment):
    deployment.start_worker(DEFAULT_MODEL)
    client = deployment.start_api().client
    alone = client.ended(client.submit(seed=7))
    assert (alone["request"]["sampler"], alone["request"]["steps"]) == ("fitted", 4)
    assert client.get("/v1/models").json()["models"][0]["unsafe_samplers"] == {}
    client.submit(n=2, sampler="ddpm", steps=20)
    assert client.draw(seed=4, n=8)[3] == client.pictures(alone)[0]
    assert (pixels(client.pictures(alone)[0]) == draw(tuned, "fitted", 4, [7])[0]).all()


def test_ddim_on_the_real_checkpoint(real):
    theirs = DDIMPipeline.from_pretrained(real.folder)(num_inference_steps=20, **seeded()).images
    assert_same_picture(real.folder, theirs, "ddim", 20)


@torch.no_grad()
def test_the_256_pixel_architecture(tmp_path):
    oracle, x = models.save(tmp_path, models.DDPM_256).unet, torch.randn(1, 3, 256, 256)
    network = ModelRunner(checkpoints.load(str(tmp_path)), CPU, "fp32", compiled=False)
    assert network.form == "fused"
    assert distance(network(x, [500], [0]), oracle(x, 500).sample) < 1e-4
