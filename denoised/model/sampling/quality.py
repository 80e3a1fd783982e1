"""How close pictures come to the converged probability-flow solution from the same noise."""

import numpy as np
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


def compare(pictures: np.ndarray, reference_pictures: np.ndarray) -> Quality:
    """Both are (N, H, W, C) pixels, and are compared on the scale of 8 bits."""
    pixels, reference = (
        torch.from_numpy(each * np.float32(255 / np.iinfo(each.dtype).max)) for each in (pictures, reference_pictures)
    )
    error = (pixels - reference).square().mean(dim=(1, 2, 3)).clamp_min(1e-3)
    psnr = 10 * torch.log10(255**2 / error)
    return Quality(
        fidelity=round(float(psnr.mean()), 2),
        worst=round(float(torch.stack([group.min() for group in psnr.split(GROUP)]).median()), 2),
        detail=round(float(_roughness(pixels) / _roughness(reference)), 3),
    )


def _roughness(pixels: Tensor) -> Tensor:
    return (pixels.diff(dim=1).abs().mean() + pixels.diff(dim=2).abs().mean()).clamp_min(1e-3)
