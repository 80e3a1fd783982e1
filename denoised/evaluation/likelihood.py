"""Bits per dimension: the variational bound of a chain, or the probability-flow likelihood of an SDE."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.diffusion import bound
from denoised.model.diffusion.forward import diffuse, per_image, read_out
from denoised.model.diffusion.schedule import Floats, NoiseLevel, Schedule
from denoised.model.networks.denoiser import Denoiser

BOUND_DRAWS = 32
FLOW_STEPS = 48

Terms = dict[str, Tensor]  # Bits per dimension of each image.


@torch.no_grad()
def variational_bound(
    denoiser: Denoiser, schedule: Schedule, x0: Tensor, labels: Sequence[int], bins: int, seed: int
) -> Terms:
    """The sum over steps is estimated from timesteps drawn in proportion to their fall in log σ."""
    random = np.random.default_rng(seed)

    def denoise(timesteps: Floats) -> tuple[Tensor, Tensor]:
        level = schedule.level(timesteps)
        x = diffuse(level, x0, x0.new_tensor(random.standard_normal(x0.shape)))
        output = denoiser(x, timesteps.tolist(), labels)
        estimate, _ = read_out(schedule, level, x, output)
        return estimate.clamp(-schedule.clip, schedule.clip), output[:, x.shape[1] :]

    chances = np.diff(schedule.log_sigmas) / np.ptp(schedule.log_sigmas)
    steps = torch.zeros_like(x0)
    for stratum in range(BOUND_DRAWS):
        drawn = np.searchsorted(np.cumsum(chances)[:-1], (stratum + random.random(len(x0))) / BOUND_DRAWS)
        term = bound.step_term(schedule, drawn + 1.0, x0, *denoise(drawn + 1.0))
        steps += term / per_image(chances[drawn] * BOUND_DRAWS, x0)
    reconstruction = bound.reconstruction_term(schedule, x0, *denoise(np.zeros(len(x0))), bins)
    terms = {"prior": bound.prior_term(schedule, x0), "steps": steps, "reconstruction": reconstruction}
    return {name: _bits(nats) for name, nats in terms.items()}


def flow_likelihood(
    denoiser: Denoiser, schedule: Schedule, x0: Tensor, labels: Sequence[int], bins: int, seed: int
) -> Terms:
    """Carry dequantised data up the flow, integrating its divergence (Song et al. 2021, appendix D.2)."""
    random, bin_width = np.random.default_rng(seed), 2 / (bins - 1)

    def velocity(x: Tensor, log_sigma: float) -> Tensor:
        """dx / d log σ."""
        level = NoiseLevel(np.full(len(x), math.exp(log_sigma)))
        output, s = denoiser(x, schedule.timestep(level.sigma).tolist(), labels), float(level.s[0])
        return s * read_out(schedule, level, x, output)[1] - s * s * x

    scale = float(schedule.level(0).a)
    x = scale * (x0 + x0.new_tensor(random.uniform(-0.5, 0.5, x0.shape) * bin_width))
    log_density = torch.full_like(x, math.log(scale * bin_width))
    places, stride = np.linspace(
        schedule.log_sigmas[0], schedule.log_sigmas[-1], FLOW_STEPS, endpoint=False, retstep=True
    )
    for log_sigma in places:  # The midpoint rule.
        middle = (x + velocity(x, log_sigma) * (stride / 2)).requires_grad_()
        move, probe = (
            velocity(middle, log_sigma + stride / 2) * stride,
            x.new_tensor(random.choice([-1.0, 1.0], x.shape)),
        )
        log_density += probe * torch.autograd.grad(move, middle, probe)[0]  # Hutchinson's estimate of the divergence.
        x = x + move.detach()
    return {"flow": _bits((x * x + math.log(2 * math.pi)) / 2 - log_density)}


def _bits(nats: Tensor) -> Tensor:
    return nats.mean(dim=(1, 2, 3)).cpu() / math.log(2)
