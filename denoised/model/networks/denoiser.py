"""What samplers need of a network."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from torch import Tensor

from denoised.model.networks.unet import UNet

# What a picture is to show. The pipeline makes it and the denoiser reads it; everything between only passes it on.
Condition = Hashable


class Denoiser(Protocol):
    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition], /) -> Tensor:
        """What the network predicts for each noisy state of `x`, followed by any variance channels."""


def plain(unet: UNet) -> Denoiser:
    """The U-Net as it is, untuned; gradients pass through it."""

    def denoise(x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return unet(x, unet.condition_of(x.new_tensor(timesteps), conditions))

    return denoise
