"""The yardstick of fidelity, and diffusers' best few-step sampler."""

import torch
from diffusers import UniPCMultistepScheduler

from denoised.files import cache_dir, write_whole
from denoised.model.codec import to_pixels
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import timesteps
from denoised.model.sampling.quality import compare
from denoised.model.sampling.solvers import dpmpp
from denoised.pictures import png

SEEDS = range(32)


def converged(model, seeds):
    """The probability-flow solution in plain fp32: DPM-Solver++ 2M over 150 levels uniform in log σ."""
    table = dpmpp(model.schedule, timesteps.geometric(model.schedule, 150, model.schedule.last))
    pipeline = Pipeline.untuned(model, batch=8)
    return pipeline.draw(pipeline.recipe(table), seeds).pixels


def score(model, pixels):
    """The quality of seeds 0 to 31, given as (32, H, W, C) pixels."""
    path = cache_dir() / "reference" / f"{model.fingerprint}.png"
    if not path.exists():
        write_whole(path, png.encode(png.sheet(list(converged(model, SEEDS)), columns=1)))
    reference = png.decode(path.read_bytes()).reshape(len(SEEDS), *model.shape[1:], -1)
    return compare(pixels, reference)


def unipc_karras(evaluate, seeds, steps):
    """diffusers' scheduler around any (x, timestep) -> ε; returns pixels."""
    scheduler = UniPCMultistepScheduler(use_karras_sigmas=True)
    scheduler.set_timesteps(steps)
    x = torch.cat([torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    for timestep in scheduler.timesteps:
        x = scheduler.step(evaluate(x, timestep), timestep, x).prev_sample
    return to_pixels(x.numpy())
