"""What a model's card offers, and what a request that names nothing gets."""

from dataclasses import replace

import pytest
import torch

from denoised.errors import UserError
from denoised.jobs.request import GenerateRequest
from denoised.jobs.resolving import resolve
from denoised.model import checkpoints
from denoised.model.calibration.flow_check import flow_is_safe
from denoised.model.cards import card_of
from denoised.model.networks.denoiser import plain
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.fitted import Calibration, Fit
from denoised.model.sampling.quality import Quality
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.samplers import SAMPLERS
from tests.exact import SCHEDULES, Mixture

CPU = torch.device("cpu")


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path))
    return checkpoints.load(str(tiny))


def calibrated(model):
    good, poor = (Quality(fidelity=fidelity, worst=30, detail=1) for fidelity in (40, 20))
    fit = Fit(timesteps=[6, 5, 4, 3, 2, 1], mixes=[], quality=good, general=poor)
    return [Calibration(fingerprint=model.fingerprint, guidance=1, default_steps=6, fits={6: fit})]


def chosen(samplers, **fields):
    order = resolve(GenerateRequest(**fields), card_of("model", samplers))
    return order.sampler, order.steps


def test_the_flow_is_followed_only_once_calibration_has_shown_that_it_can_be(model):
    assert chosen(SamplerSet(model)) == ("dpmpp-sde", 25)
    assert chosen(SamplerSet(model, calibrated(model))) == ("fitted", 6)
    assert chosen(SamplerSet(model, calibrated(model)), steps=9) == ("unipc", 9)
    named = replace(model, metadata=model.metadata.model_copy(update={"sampler": "ddpm"}))
    assert chosen(SamplerSet(named, calibrated(model))) == ("ddpm", 1000)


def test_a_models_own_sampler_gives_way_only_to_a_table_that_fits_the_request(pets):
    model = checkpoints.load(str(pets))
    named = replace(model, metadata=model.metadata.model_copy(update={"sampler": "dpmpp-sde", "guidance": 1}))
    samplers = SamplerSet(named, calibrated(model))
    requests = [{}, {"steps": 6}, {"steps": 6, "guidance": 2}]
    assert [chosen(samplers, **fields)[0] for fields in requests] == ["dpmpp-sde", "fitted", "dpmpp-sde"]


def test_an_unsafe_flow_is_used_only_when_spelled_out(model):
    unsafe = SamplerSet(model, calibrated(model), flow_is_safe=False)
    assert card_of("model", unsafe).unsafe_samplers.keys() >= {"fitted", "unipc", "dpmpp", "ddim"}
    assert set(card_of("model", unsafe).samplers) >= {"ddpm", "dpmpp-sde", "langevin", "sde", "pc"}
    assert not card_of("model", unsafe).unsafe_samplers.keys() & card_of("model", unsafe).samplers
    assert [chosen(unsafe), chosen(unsafe, steps=6)] == [("dpmpp-sde", 25), ("dpmpp-sde", 6)]
    assert chosen(unsafe, eta=1) == ("ddim", 50)  # It then adds as much noise as ddpm.
    for sampler in ("fitted", "unipc", "dpmpp", "ddim"):
        assert chosen(unsafe, sampler=sampler, steps=6) == (sampler, 6)
        with pytest.raises(UserError, match="gives noisy pictures"):
            chosen(unsafe, sampler=sampler)


@pytest.mark.parametrize(("kind", "safe"), [("perfect", True), ("blind to scale", False), ("untrained", True)])
def test_the_flow_check(model, kind, safe):
    perfect = Mixture((1.0,), (0.0,), (0.01,)).network(model.schedule)

    def blind_to_scale(*arguments):
        epsilon = perfect(*arguments)
        return epsilon / epsilon.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1)

    network = {"perfect": perfect, "blind to scale": blind_to_scale, "untrained": plain(model.unet)}[kind]
    pipeline = Pipeline.untuned(model)
    assert not flow_is_safe(replace(pipeline, denoiser=lambda x, *_: x * torch.nan))
    assert flow_is_safe(replace(pipeline, denoiser=network)) is safe
    assert flow_is_safe(replace(pipeline, denoiser=None)) is safe  # From the cache.


@pytest.mark.parametrize("sampler", ["dpmpp-sde", "sde", "pc", "langevin"])
def test_an_error_in_epsilon_at_high_noise_does_not_carry_the_picture_out_of_range(model, sampler):
    schedule = SCHEDULES["cosine"].model_copy(update={"clip_sample": True})
    model = replace(model, schedule=schedule)

    def biased(x, timesteps, _):
        """Takes the noise out around whatever brightness it is shown, and a little too much."""
        level = schedule.level(timesteps[0])
        return (x - x.mean(dim=(1, 2, 3), keepdim=True)) / float(level.s) + 0.05 * (level.sigma > 1)

    table = SamplerSet(model).table(sampler, SAMPLERS[sampler].step_range(schedule).default)
    pipeline = replace(Pipeline.untuned(model), denoiser=biased)
    assert next(pipeline.denoise(pipeline.recipe(table), range(4))).abs().max() <= 1
