"""The terms of the variational bound (Ho et al. 2020, eq. 5), in nats for each value of each image."""

import math

import numpy as np
import torch
from torch import Tensor

from denoised.model.forward import per_image
from denoised.model.schedule import Floats, Schedule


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


def reconstruction_term(schedule: Schedule, x0: Tensor, estimate: Tensor, learned: Tensor, levels: int) -> Tensor:
    """−log p(x₀ | x₁), with the Gaussian's mass gathered into `levels` bins (eq. 13)."""
    scale = torch.exp(_log_variance(schedule, np.zeros(len(x0)), learned, x0) / 2).double()
    half_bin = 1 / (levels - 1)
    upper = torch.where(x0 > 1 - half_bin, math.inf, (x0 - estimate + half_bin) / scale)
    lower = torch.where(x0 < half_bin - 1, -math.inf, (x0 - estimate - half_bin) / scale)
    # Mirrored into the lower tail, where a logarithm keeps its digits however far the miss.
    lower, upper = torch.where(lower > 0, -upper, lower), torch.where(lower > 0, -lower, upper)
    log_upper, log_lower = torch.special.log_ndtr(upper), torch.special.log_ndtr(lower)
    return -(log_upper + torch.log(-torch.expm1(log_lower - log_upper))).float()


def _log_variance(schedule: Schedule, timesteps: Floats, learned: Tensor, like: Tensor) -> Tensor:
    """Of the reverse step. At t = 0 the posterior has no variance, so the decoder has β₀."""
    above = np.maximum(timesteps, 1)
    posterior = schedule.level(above).posterior(schedule.level(above - 1))
    small = per_image(np.log(posterior.variance), like)
    large = per_image(np.log(np.where(timesteps > 0, posterior.beta, schedule.level(0).s ** 2)), like)
    if schedule.variance_type == "learned":
        return learned.clamp_min(1e-20).log()
    if schedule.variance_type == "learned_range":
        return small + (learned + 1) / 2 * (large - small)
    return (
        large if schedule.variance_type == "fixed_large" else torch.where(per_image(timesteps, like) > 0, small, large)
    )
