"""What samplers need of a network."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from denoised.model.networks.unet import UNet
from denoised.model.transfers import upload

# What a picture is to show. The pipeline makes it and the denoiser reads it; everything between only passes it on.
Condition = Hashable


@dataclass(frozen=True, eq=False)
class Adjustment:
    """What one step of a tuned table adds to the columns of any condition."""

    columns: Tensor


class Adjusted(NamedTuple):
    condition: Condition
    adjustment: Adjustment


class Denoiser(Protocol):
    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition], /) -> Tensor:
        """What the network predicts for each noisy state of `x`, followed by any variance channels."""


def columns_of(unet: UNet, timestep: float, condition: Condition) -> Tensor:
    """One row of what the U-Net takes beside the state."""
    if isinstance(condition, Adjusted):
        return columns_of(unet, timestep, condition.condition) + condition.adjustment.columns
    return unet.condition_of(upload(np.array([timestep], dtype=np.float32), unet.device), [condition])[0]


def plain(unet: UNet) -> Denoiser:
    """The U-Net as it is, untuned; gradients pass through it."""

    def denoise(x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return unet(x, unet.condition_of(x.new_tensor(timesteps), conditions))

    return denoise
