"""Distances between two sets of pictures, in DINOv2's features. They are not comparable with Inception FID."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.errors import UserError
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.runtime.devices import native_precision

FEATURE_MODEL = "facebook/dinov2-small"
JACKKNIFE_BLOCKS = 20
_NO_ROOM = f"there is too little free memory for {FEATURE_MODEL}; free some, or give --samples 0"
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Estimate(NamedTuple):
    value: float
    error: float  # The standard error.


class Features:
    def __init__(self, device: torch.device) -> None:
        try:
            from transformers import AutoModel
        except ImportError as error:
            raise UserError(
                "sample quality needs the evaluate extra (`pip install '.[evaluate]'`), or give --samples 0"
            ) from error
        self._device = device
        self._dtype = torch.bfloat16 if native_precision(device) == "bf16" else torch.float32
        try:
            with explain_out_of_memory(_NO_ROOM):
                self._model = AutoModel.from_pretrained(FEATURE_MODEL).to(device, self._dtype).eval()
        except OSError as error:
            raise UserError(f"cannot download {FEATURE_MODEL}; check the network, or give --samples 0") from error

    @torch.no_grad()
    @explain_out_of_memory(_NO_ROOM)
    def __call__(self, images: Tensor) -> Tensor:
        """(N, C, H, W) in −1 to 1 -> (N, 384)."""
        side = 112 if max(images.shape[2:]) <= 64 else 224  # Enlarging small pictures further shows nothing new.
        mean, deviation = (
            torch.tensor(v, device=self._device)[:, None, None] for v in (_IMAGENET_MEAN, _IMAGENET_DEVIATION)
        )
        features = []
        for batch in images.split(32):
            batch = F.interpolate(batch[:, :3].to(self._device) / 2 + 0.5, (side, side), mode="bicubic", antialias=True)
            features.append(self._model(((batch.clamp(0, 1) - mean) / deviation).to(self._dtype)).pooler_output)
        return torch.cat(features).cpu().double()


def kernel_distance(first: Tensor, second: Tensor) -> Estimate:
    """KID (Bińkowski et al. 2018): unbiased squared MMD with a cubic kernel, and its jackknife error."""
    blocks = min(JACKKNIFE_BLOCKS, len(first), len(second))
    sets = first.tensor_split(blocks), second.tensor_split(blocks)

    def mean_kernels(i: int, j: int) -> Tensor:
        """Leaving out each block in turn, and last leaving out none."""
        sums, counts = first.new_zeros(2, blocks, blocks)
        for row, left in enumerate(sets[i]):
            for column, right in enumerate(sets[j]):
                kernel, own = (left @ right.T / first.shape[1] + 1) ** 3, i == j and row == column
                sums[row, column] = kernel.sum() - own * kernel.trace()
                counts[row, column] = kernel.numel() - own * len(kernel)
        kept = 1 - torch.eye(blocks + 1, blocks, dtype=first.dtype)
        return (kept @ sums * kept).sum(dim=1) / (kept @ counts * kept).sum(dim=1)

    estimates = mean_kernels(0, 0) + mean_kernels(1, 1) - 2 * mean_kernels(0, 1)
    return Estimate(float(estimates[-1]), math.sqrt((blocks - 1) * estimates[:-1].var(correction=0)))


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to each set. It is biased upwards for small sets."""
    covariance, other = first.T.cov(), second.T.cov()
    overlap = torch.linalg.eigvals(covariance @ other).real.clamp_min(0).sqrt().sum()
    shift = (first.mean(dim=0) - second.mean(dim=0)).square().sum()
    return float(shift + covariance.trace() + other.trace() - 2 * overlap)
