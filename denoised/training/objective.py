"""The training loss of all four processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from denoised.model.diffusion.bound import step_term
from denoised.model.diffusion.forward import diffuse, per_image, read_out
from denoised.model.diffusion.schedule import Floats, Schedule


def draw_timesteps(schedule: Schedule, count: int, random: np.random.Generator) -> Floats:
    """Uniform, and evenly spread within a batch, which lowers the gradient's variance (Kingma et al. 2021)."""
    shares = (random.random() + np.arange(count) / count) % 1
    return shares * schedule.last if schedule.continuous else np.floor(shares * schedule.num_train_timesteps)


def loss(
    schedule: Schedule, network: Callable[[Tensor], Tensor], x0: Tensor, timesteps: Floats, noise: Tensor
) -> Tensor:
    """The squared error of what the network predicts.

    For ε that is L_simple, and equally denoising score matching, ‖s·score + ε‖². For v it is the same error
    weighted by 1 + σ², which teaches the shapes that are decided at high noise many times sooner.
    """
    level = schedule.level(timesteps)
    x = diffuse(level, x0, noise)
    output = network(x).float()
    prediction, learned = output[:, : x.shape[1]], output[:, x.shape[1] :]
    velocity = per_image(level.a, x0) * noise - per_image(level.s, x0) * x0
    target = {"epsilon": noise, "v_prediction": velocity, "sample": x0}[schedule.prediction_type]
    simple = (prediction - target).square().mean()
    if not schedule.learns_variance:
        return simple
    # The bound trains the variance alone (Nichol & Dhariwal 2021, eq. 16).
    estimate, _ = read_out(schedule, level, x, output)
    terms = step_term(schedule, np.maximum(timesteps, 1), x0, estimate.detach().clamp(-1, 1), learned)
    return simple + torch.mean(terms) * schedule.num_train_timesteps / 1000
