"""The yardstick of fidelity, and diffusers' best few-step sampler."""

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler

from denoised.files import cache_dir, write_whole
from denoised.model import drawing, timesteps
from denoised.model.quality import compare, levels
from denoised.model.samplers import dpmpp
from denoised.pictures import png

SEEDS = range(32)


def converged(model, seeds):
    """The probability-flow solution in plain fp32: DPM-Solver++ 2M over 150 levels uniform in log σ."""
    table = dpmpp(model.schedule, timesteps.geometric(model.schedule, 150, model.schedule.last))
    return drawing.finish(drawing.plain(model.unet), drawing.start(model, table, seeds), 8)


def score(model, pixels):
    """The quality of seeds 0 to 31, given as (32, C, H, W) from 0 to 255."""
    path = cache_dir() / "reference" / f"{model.fingerprint}.png"
    if not path.exists():
        write_whole(path, drawing.sheet(converged(model, SEEDS), columns=1))
    reference = png.decode(path.read_bytes()).reshape(len(SEEDS), *model.shape[1:], -1).transpose(0, 3, 1, 2)
    return compare(pixels, torch.from_numpy(reference.astype(np.float32)))


def unipc_karras(evaluate, seeds, steps):
    """diffusers' scheduler around any (x, timestep) -> ε; returns pixels from 0 to 255."""
    scheduler = UniPCMultistepScheduler(use_karras_sigmas=True)
    scheduler.set_timesteps(steps)
    x = torch.cat([torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    for timestep in scheduler.timesteps:
        x = scheduler.step(evaluate(x, timestep), timestep, x).prev_sample
    return levels(x)
