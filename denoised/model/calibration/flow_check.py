"""Find out whether the probability flow takes a network from noise to pictures.

A briefly trained network predicts ε of about unit size whatever it is shown, as its norms hide the input's scale.
Starting noise that is a little stronger than average is then never all removed. The flow carries that excess to the
end, where it is the whole picture; samplers that add fresh noise replace it on the way.
"""

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from denoised.files import cache_dir, write_whole
from denoised.model.diffusion.forward import diffuse, read_out
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.row import states_of
from denoised.model.sampling.samplers import FLOW_SAMPLER, SAFE_SAMPLER

VERSION = 1  # Of the check, in the names of cached verdicts.
DEVIATIONS = 3  # The starting noise is as strong as that of one seed in 700.
PROBE_SIGMA = 0.05
# A perfect network's error is below 1 on any data, and about 0.3 on photographs.
HIGHEST_ERROR = 0.7
# An untrained network has that error with every sampler, which says nothing against the flow.
FACTOR_OVER_SAFE_SAMPLER = 2
SMALL_PIXELS = 64 * 64  # Larger models get fewer seeds, since each costs more and varies less.


def flow_is_safe(pipeline: Pipeline) -> bool:
    """The verdict is cached, since a large model on a CPU takes many seconds over it."""
    if pipeline.checkpoint.text_encoder:  # Those that load were trained for long, and trying one takes minutes.
        return True
    if pipeline.checkpoint.metadata.distilled:  # Its original was tried, and its table was checked.
        return True
    path = cache_dir() / "flow-checks" / f"{pipeline.checkpoint.fingerprint}-{VERSION}"
    with suppress(OSError):
        return path.read_text() == "safe"
    error = _error(pipeline, FLOW_SAMPLER)
    if not math.isfinite(error):  # Perhaps only in this precision, so it is not cached.
        return False
    unsafe = error > HIGHEST_ERROR and error > FACTOR_OVER_SAFE_SAMPLER * _error(pipeline, SAFE_SAMPLER)
    with suppress(OSError):
        write_whole(path, b"unsafe" if unsafe else b"safe")
    return not unsafe


def _error(pipeline: Pipeline, sampler: str) -> float:
    """Add a little noise to the sampler's pictures, and see how far the network moves them in taking it out.

    This is the squared distance over the noise's variance. It is large if there was noise in them already, or if
    they lie out of range.
    """
    samplers, schedule, shape = pipeline.samplers, pipeline.checkpoint.schedule, pipeline.codec.state_shape
    seeds = range(4 if math.prod(shape[1:]) <= SMALL_PIXELS else 1)
    recipe = pipeline.recipe(samplers.table(sampler, samplers.step_ranges[sampler].default), guidance=1)
    rows = pipeline.begin(recipe, seeds)
    pictures = torch.cat(list(pipeline.denoise(recipe, seeds, torch.stack([*map(_strengthened, states_of(rows))]))))

    timesteps = np.full(len(rows), schedule.timestep(PROBE_SIGMA).round())
    level = schedule.level(timesteps)
    noisy = diffuse(level, pictures, pictures.new_tensor(np.random.default_rng(0).standard_normal(pictures.shape)))
    output = pipeline.denoiser(noisy, timesteps.tolist(), [row.condition for row in rows])
    estimates, _ = read_out(schedule, level, noisy, output)
    return float((estimates - pictures).square().mean()) / float(level.sigma[0]) ** 2


def _strengthened(noise: Tensor) -> Tensor:
    """The root mean square of n normal values has a deviation of 1 / √(2n)."""
    return noise / noise.square().mean().sqrt() * (1 + DEVIATIONS / math.sqrt(2 * noise.numel()))
