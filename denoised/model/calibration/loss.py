"""How far a student's pictures are from its teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH_SIDE, PATCH_WEIGHT = 4, 0.5
LEAST_ERROR = (1 / 127.5) ** 2  # One level of eight bits.


def picture_loss(pictures: Tensor, targets: Tensor, texture_weight: float) -> Tensor:
    """The sum of three terms.

    The log of each picture's squared error is what fidelity measures. The same for each patch keeps smooth surfaces
    free of grain. Blurring lowers both where a texture cannot be placed exactly, so the third compares its amount.
    """
    targets = targets.clamp(-1, 1)
    # Past black or white, a pixel that should be just that is right.
    pictures = torch.where(targets.abs() == 1, pictures.clamp(-1, 1), pictures)
    errors = (pictures - targets).square().mean(dim=1, keepdim=True)
    whole, patches = errors.mean(dim=(2, 3)), F.avg_pool2d(errors, PATCH_SIDE, ceil_mode=True)
    fidelity = (whole + LEAST_ERROR).log().mean() + PATCH_WEIGHT * (patches + LEAST_ERROR).log().mean()
    return fidelity + texture_weight * (_texture(pictures) - _texture(targets)).abs().mean()


def _texture(pictures: Tensor) -> Tensor:
    """The log of the squared differences between neighbours, in overlapping patches."""
    down, across = pictures.diff(dim=2)[:, :, :, :-1], pictures.diff(dim=3)[:, :, :-1]
    energy = (down.square() + across.square()).mean(dim=1, keepdim=True)
    return (F.avg_pool2d(energy, PATCH_SIDE, PATCH_SIDE // 2, ceil_mode=True) + 4 * LEAST_ERROR).log()
