"""Layers whose weights are kept in oneDNN's own layout, into which it would otherwise copy them at every call."""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS, _TYPICAL_SIDE = 1024, 32  # oneDNN chooses a layout for an input, and it serves any other.


def is_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedConv(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, padding: int = 0, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self._bias, self._geometry = bias, ([padding] * 2, [stride] * 2, [1, 1], groups)
        typical_input = [1, groups * weight.shape[1], _TYPICAL_SIDE, _TYPICAL_SIDE]
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, typical_input)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self._weight, self._bias, *self._geometry, "none", [], "")


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS), bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")

    def then_gelu(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "gelu", [], "none")

    def then_multiply(self, x: Tensor, factor: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, factor, self._weight, self._bias, "mul")


class PackedGatedGelu(nn.Module):
    """The activation and the gating happen as the products are written."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.value, self.gate = map(PackedLinear, weight.chunk(2), bias.chunk(2), strict=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.value.then_multiply(x, self.gate.then_gelu(x))
