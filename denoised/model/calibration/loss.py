"""How far a student's pictures are from its teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH_SIDE, PATCH_WEIGHT, TEXTURE_WEIGHT = 4, 0.5, 5.0
LEAST_ERROR = (1 / 127.5) ** 2  # One level of eight bits.


def picture_loss(pictures: Tensor, targets: Tensor) -> Tensor:
    """The sum of three terms.

    The log of each picture's squared error is what fidelity measures. The same for each patch gives smooth surfaces
    their share. Where a texture cannot be placed exactly, both favour spreading it evenly, which blurs it and leaves
    a grain around it. So the third compares the amount of texture in each patch.
    """
    targets = targets.clamp(-1, 1)
    # Past black or white, a pixel that should be just that is right.
    pictures = torch.where(targets.abs() == 1, pictures.clamp(-1, 1), pictures)
    errors = (pictures - targets).square().mean(dim=1, keepdim=True)
    whole, patches = errors.mean(dim=(2, 3)), F.avg_pool2d(errors, PATCH_SIDE, ceil_mode=True)
    fidelity = (whole + LEAST_ERROR).log().mean() + PATCH_WEIGHT * (patches + LEAST_ERROR).log().mean()
    return fidelity + TEXTURE_WEIGHT * (_texture(pictures) - _texture(targets)).abs().mean()


def _texture(pictures: Tensor) -> Tensor:
    """The log of the squared differences between neighbours in overlapping patches, for brightness and colour apart."""
    brightness = pictures.mean(dim=1, keepdim=True)
    parts = [brightness, pictures - brightness] if pictures.shape[1] > 1 else [brightness]
    energy = torch.cat([_squared_differences(part) for part in parts], dim=1)
    return (F.avg_pool2d(energy, PATCH_SIDE, PATCH_SIDE // 2, ceil_mode=True) + LEAST_ERROR / 2).log()


def _squared_differences(pictures: Tensor) -> Tensor:
    down, across = pictures.diff(dim=2)[:, :, :, :-1], pictures.diff(dim=3)[:, :, :-1]
    return (down.square() + across.square()).mean(dim=1, keepdim=True)
