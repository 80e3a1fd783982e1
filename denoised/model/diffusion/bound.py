"""The terms of the variational bound (Ho et al. 2020, eq. 5), in nats for each value of each image."""

import math

import numpy as np
import torch
from torch import Tensor

from denoised.model.diffusion.forward import per_image
from denoised.model.diffusion.schedule import Floats, Schedule


def prior_term(schedule: Schedule, x0: Tensor) -> Tensor:
    """KL(q(x_T | x₀) ‖ N(0, I))."""
    top = schedule.level(schedule.last)
    return (float(top.a) ** 2 * (x0**2 - 1) - 2 * math.log(top.s)) / 2


def step_term(schedule: Schedule, timesteps: Floats, x0: Tensor, estimate: Tensor, learned: Tensor) -> Tensor:
    """KL(q(x_{t−1} | x_t, x₀) ‖ p(x_{t−1} | x_t)), for whole timesteps from 1 up."""
    posterior = schedule.level(timesteps).posterior(schedule.level(timesteps - 1))
    log_variance = _log_variance(schedule, timesteps, learned, x0)
    log_ratio = per_image(np.log(posterior.variance), x0) - log_variance
    miss = per_image(posterior.from_x0, x0) * (x0 - estimate)
    return (torch.expm1(log_ratio) - log_ratio + miss**2 * torch.exp(-log_variance)) / 2


def reconstruction_term(schedule: Schedule, x0: Tensor, estimate: Tensor, learned: Tensor, bins: int) -> Tensor:
    """−log p(x₀ | x₁), with the Gaussian's mass gathered into `bins` bins (eq. 13)."""
    lowest = np.zeros(len(x0))
    if schedule.learns_variance:
        return _binned(x0, estimate, _log_variance(schedule, lowest, learned, x0), bins)
    # Sampling adds no noise here, so the variance is free. The paper's small one suits photographs, but is far too
    # small on a ladder of levels; each image takes the better of the two, and pays one bit to say which.
    costs = torch.stack([_binned(x0, estimate, v, bins) for v in _log_variance_range(schedule, lowest, x0)])
    return costs.mean(dim=(2, 3, 4), keepdim=True).amin(dim=0).expand_as(x0) + math.log(2) / x0[0].numel()


def _binned(x0: Tensor, estimate: Tensor, log_variance: Tensor, bins: int) -> Tensor:
    scale, half_bin = torch.exp(log_variance / 2).double(), 1 / (bins - 1)
    upper = torch.where(x0 > 1 - half_bin, math.inf, (x0 - estimate + half_bin) / scale)
    lower = torch.where(x0 < half_bin - 1, -math.inf, (x0 - estimate - half_bin) / scale)
    # Mirrored into the lower tail, where a logarithm keeps its digits however far the miss.
    lower, upper = torch.where(lower > 0, -upper, lower), torch.where(lower > 0, -lower, upper)
    log_upper, log_lower = torch.special.log_ndtr(upper), torch.special.log_ndtr(lower)
    return -(log_upper + torch.log(-torch.expm1(log_lower - log_upper))).float()


def _log_variance(schedule: Schedule, timesteps: Floats, learned: Tensor, like: Tensor) -> Tensor:
    """Of the reverse step."""
    small, large = _log_variance_range(schedule, timesteps, like)
    if schedule.variance_type == "learned":
        return learned.clamp_min(1e-20).log()
    if schedule.variance_type == "learned_range":
        return small + (learned + 1) / 2 * (large - small)
    return large if schedule.variance_type == "fixed_large" else small


def _log_variance_range(schedule: Schedule, timesteps: Floats, like: Tensor) -> tuple[Tensor, Tensor]:
    """log β̃ and log β. At t = 0 the posterior has no variance, so the next step's stands in."""
    above = np.maximum(timesteps, 1)
    posterior = schedule.level(above).posterior(schedule.level(above - 1))
    beta = np.where(timesteps > 0, posterior.beta, schedule.level(0).s ** 2)
    return per_image(np.log(posterior.variance), like), per_image(np.log(beta), like)
