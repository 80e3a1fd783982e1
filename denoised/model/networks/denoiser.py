"""What samplers need of a network."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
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


def columns_of(unet: UNet, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
    """What the U-Net takes beside the states. Either all the conditions are adjusted, or none is."""
    if adjusted := [each for each in conditions if isinstance(each, Adjusted)]:
        adjustments = torch.stack([each.adjustment.columns for each in adjusted])
        return columns_of(unet, timesteps, [each.condition for each in adjusted]) + adjustments
    return unet.condition_of(upload(np.array(timesteps, dtype=np.float32), unet.device), conditions)


def plain(unet: UNet) -> Denoiser:
    """The U-Net as it is, untuned; gradients pass through it."""

    def denoise(x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return unet(x, columns_of(unet, timesteps, conditions))

    return denoise
