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
from denoised.model import drawing
from denoised.model.checkpoint import Checkpoint
from denoised.model.forward import diffuse, read_out
from denoised.model.repertoire import Repertoire, general_samplers
from denoised.model.samplers import SAFE_SAMPLER
from denoised.model.step import Denoiser

VERSION = 1  # Of the check, in the names of cached verdicts.
DEVIATIONS = 3  # The starting noise is as strong as that of one seed in 700.
PROBE_SIGMA = 0.05
# A perfect network's error is below 1 on any data, and about 0.3 on photographs.
HIGHEST_ERROR = 0.7
# An untrained network has that error with every sampler, which says nothing against the flow.
FACTOR_OVER_SAFE_SAMPLER = 2
SMALL_PIXELS = 64 * 64


def flow_is_safe(network: Denoiser, checkpoint: Checkpoint, device: torch.device) -> bool:
    """The verdict is cached, since a large model on a CPU takes many seconds over it."""
    path = cache_dir() / "flow-checks" / f"{checkpoint.fingerprint}-{VERSION}"
    with suppress(OSError):
        return path.read_text() == "safe"
    repertoire = Repertoire(checkpoint, device)
    error = _error(network, repertoire, "unipc")
    if not math.isfinite(error):  # Perhaps only in this precision, so it is not cached.
        return False
    unsafe = error > HIGHEST_ERROR and error > FACTOR_OVER_SAFE_SAMPLER * _error(network, repertoire, SAFE_SAMPLER)
    with suppress(OSError):
        write_whole(path, b"unsafe" if unsafe else b"safe")
    return not unsafe


def _error(network: Denoiser, repertoire: Repertoire, sampler: str) -> float:
    """Add a little noise to the sampler's pictures, and see how far the network moves them in taking it out.

    This is the squared distance over the noise's variance. It is large if there was noise in them already, or if
    they lie out of range.
    """
    checkpoint, schedule = repertoire.checkpoint, repertoire.checkpoint.schedule
    seeds = range(4 if math.prod(checkpoint.shape[1:]) <= SMALL_PIXELS else 1)
    table = repertoire.table(sampler, general_samplers(schedule)[sampler].default)
    rows = [row._replace(x=_strengthened(row.x)) for row in drawing.start(checkpoint, table, seeds, guidance=1)]
    pictures = drawing.finish(network, rows)

    timestep = float(schedule.timestep(PROBE_SIGMA).round())
    level = schedule.level(np.full(len(rows), timestep))
    noise = pictures.new_tensor(np.random.default_rng(0).standard_normal(pictures.shape))
    noisy = diffuse(level, pictures, noise)
    estimates, _ = read_out(schedule, level, noisy, network(noisy, [(timestep, row.label) for row in rows]))
    return float((estimates - pictures).square().mean()) / float(level.sigma[0]) ** 2


def _strengthened(noise: Tensor) -> Tensor:
    """The root mean square of n normal values has a deviation of 1 / √(2n)."""
    return noise / noise.square().mean().sqrt() * (1 + DEVIATIONS / math.sqrt(2 * noise.numel()))
