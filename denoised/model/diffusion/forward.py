"""The forward process on a batch in which each image has a noise level of its own."""

from torch import Tensor

from denoised.model.diffusion.schedule import Floats, NoiseLevel, Schedule


def per_image(numbers: Floats, like: Tensor) -> Tensor:
    """(N,) or (N, k) on the host -> (N, 1, 1, 1) or (k, N, 1, 1, 1) beside `like`."""
    return like.new_tensor(numbers.T)[..., None, None, None]


def diffuse(level: NoiseLevel, x0: Tensor, noise: Tensor) -> Tensor:
    """The forward process in closed form."""
    return per_image(level.a, x0) * x0 + per_image(level.s, x0) * noise


def read_out(schedule: Schedule, level: NoiseLevel, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """x₀ and ε from the network's output."""
    x0, epsilon = apply_readout(per_image(schedule.readout(level), x), x, output[:, : x.shape[1]])
    return x0, epsilon


def apply_readout(weights: Tensor, x: Tensor, prediction: Tensor) -> Tensor:
    """x₀ and ε, stacked, given the four weights of `Schedule.readout` for each image; given the first two, x₀."""
    return (weights[0::2] * x).add_(weights[1::2] * prediction)
