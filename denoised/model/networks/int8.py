"""A U-Net's residual convolutions in 8-bit integers, for a compiler. The rest stays in floating point.

Weights have a scale for each output channel, and activations one for each row, so no row affects another.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.fusion import FoldedNorm, Tuned, fused, stored
from denoised.model.networks.layers import Resnet

LEAST_SILU = -0.2785
ZERO_POINT = 15  # SiLU is barely ever negative, so nearly all 256 levels are left for what is above zero.


def is_supported() -> bool:
    """Without these instructions, oneDNN's sums of 8-bit products can overflow."""
    abilities = torch.cpu.get_capabilities()
    return any(abilities.get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))


def quantised(original: nn.Module, dtype: torch.dtype) -> Tuned:
    """A copy for the compiler, with the rest in `dtype`."""
    tuned = fused(original, dtype, for_compiler=True)
    for name, resnet in original.named_modules():
        if isinstance(resnet, Resnet) and resnet.resample is None:
            parts = {
                "norm1": QuantisingNorm(resnet.norm1),
                "conv1": Int8Conv(resnet.conv1, dtype),
                "norm2": QuantisingNorm(resnet.norm2),
                "dropout": nn.Identity(),
                "conv2": Int8Conv(resnet.conv2, dtype),
            }
            for part, module in parts.items():
                tuned.network.set_submodule(f"{name}.{part}", module)
    return tuned


class Quantised(NamedTuple):
    levels: Tensor  # uint8, with a border of zero points.
    scale: Tensor  # (N,)


class QuantisingNorm(FoldedNorm):
    def forward(  # type: ignore[override]
        self, x: Tensor, offset: Tensor | None = None, modulation: Tensor | None = None
    ) -> Quantised:
        h = x.float()
        mean, square, least, most = map(stored, (h.mean((2, 3)), (h * h).mean((2, 3)), h.amin((2, 3)), h.amax((2, 3))))
        gain, shift = map(stored, self.gain_and_shift(mean, square, offset, modulation))
        peak = (torch.maximum(gain * least, gain * most) + shift).amax(dim=1)  # SiLU is never above its input.
        scale = stored((peak / (255 - ZERO_POINT)).clamp_min(-LEAST_SILU / ZERO_POINT))
        # As (N, pixels, C): the compiler would give a tensor of four dimensions another layout.
        h = F.silu(h.flatten(2).mT * gain[:, None] + shift[:, None])
        levels = stored((h * stored(1 / scale)[:, None, None] + (ZERO_POINT + 0.5)).to(torch.uint8))
        # Padded here, since oneDNN is much slower with a zero point of its own.
        return Quantised(F.pad(levels.mT.unflatten(2, x.shape[2:]), (1, 1, 1, 1), value=ZERO_POINT), scale)


class Int8Conv(nn.Module):
    def __init__(self, conv: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        assert isinstance(conv, nn.Conv2d) and conv.bias is not None
        weight, self.dtype = conv.weight.detach(), dtype
        scales = weight.abs().amax(dim=(1, 2, 3)).clamp_min(1e-12) / 127
        levels = (weight / scales[:, None, None, None]).round()
        self.levels, self.scales = nn.Buffer(levels.to(torch.int8)), nn.Buffer(scales)
        self.zero_points = nn.Buffer(torch.zeros(len(scales), dtype=torch.int64))
        # What the zero point adds to each sum is taken out by the convolution's bias.
        self.zero_response = nn.Buffer(-ZERO_POINT * scales * levels.sum(dim=(1, 2, 3)))
        self.bias = nn.Buffer(conv.bias.detach()[:, None, None].clone())

    def forward(self, x: Quantised) -> Tensor:
        geometry = [1, 1], [0, 0], [1, 1], 1
        # The compiler does this once.
        packed = torch.ops.onednn.qconv_prepack(self.levels, self.scales, 1.0, 0, *geometry, list(x.levels.shape))
        weights = packed, self.scales, self.zero_points, self.zero_response
        sums = torch.ops.onednn.qconv_pointwise(
            x.levels, 1.0, 0, *weights, *geometry, 1.0, 0, self.dtype, "none", [], ""
        )
        return (sums * x.scale[:, None, None, None] + self.bias).to(self.dtype)
