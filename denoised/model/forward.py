"""The forward process on a batch in which each image has a noise level of its own."""

from torch import Tensor

from denoised.model.schedule import Floats, Level, Schedule


def per_image(numbers: Floats, like: Tensor) -> Tensor:
    """(N,) or (N, k) on the host -> (N, 1, 1, 1) or (k, N, 1, 1, 1) beside `like`."""
    return like.new_tensor(numbers.T)[..., None, None, None]


def diffuse(level: Level, x0: Tensor, noise: Tensor) -> Tensor:
    """The forward process in closed form."""
    return per_image(level.a, x0) * x0 + per_image(level.s, x0) * noise


def read_out(schedule: Schedule, level: Level, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """x₀ and ε from the network's output."""
    weights, output = per_image(schedule.readout(level), x), output[:, : x.shape[1]]
    return weights[0] * x + weights[1] * output, weights[2] * x + weights[3] * output
