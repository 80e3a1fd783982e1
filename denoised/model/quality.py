"""How close pictures come to the converged probability-flow solution from the same noise."""

import torch
from pydantic import BaseModel
from torch import Tensor

GROUP = 32


class Quality(BaseModel):
    fidelity: float  # Mean PSNR of 8-bit images, in dB.
    worst: float  # The PSNR of the worst image in 32; with several such groups, their median.
    detail: float  # Differences between neighbouring pixels, over the reference's: below 1 is blur.

    def holds(self) -> bool:
        """Whether this is good enough for a model's default."""
        return self.fidelity >= 35 and self.worst >= 24 and 0.95 <= self.detail <= 1.05


def levels(x: Tensor, bit_depth: int = 8) -> Tensor:
    """Map −1 to 1 onto whole pixel values. NaN stays NaN."""
    return ((x / 2 + 0.5).clamp(0, 1) * (2**bit_depth - 1)).round()


def compare(pixels: Tensor, reference: Tensor) -> Quality:
    """Both are (N, C, H, W), from 0 to 255."""
    error = (pixels - reference).square().mean(dim=(1, 2, 3)).clamp_min(1e-3)
    psnr = 10 * torch.log10(255**2 / error)
    return Quality(
        fidelity=round(float(psnr.mean()), 2),
        worst=round(float(torch.stack([group.min() for group in psnr.split(GROUP)]).median()), 2),
        detail=round(float(_roughness(pixels) / _roughness(reference)), 3),
    )


def _roughness(pixels: Tensor) -> Tensor:
    return (pixels.diff(dim=2).abs().mean() + pixels.diff(dim=3).abs().mean()).clamp_min(1e-3)
