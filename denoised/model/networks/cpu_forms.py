"""Faster forms for large networks that run on a CPU uncompiled, at any size."""

import itertools

import torch
from torch import Tensor, nn

from denoised.model.networks.fusion import SubpixelUpsample
from denoised.model.networks.layers import Attention
from denoised.model.networks.transformer import CrossAttention, SelfAttention

QUERIES_AT_ONCE = 512  # Their scores stay in the cache.


def adapt_to_cpu(network: nn.Module, exact_scores: bool = False) -> None:
    """Change a fused network in place. `exact_scores` is for one whose attention needs them in fp32."""
    weight = next(network.parameters())
    if weight.device.type != "cpu" or weight.dtype != torch.bfloat16 or not _has_onednn_bf16():
        return
    for name, module in list(network.named_modules()):
        if isinstance(module, Attention | SelfAttention | CrossAttention) and not exact_scores:
            module.attend = attend_in_chunks
        elif isinstance(module, SubpixelUpsample):
            module.convolve = PackedConv(module.weight, module.bias, padding=[1, 1], stride=[1, 1])
            del module.weight
        elif isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            padding, stride = [int(each) for each in module.padding], list(module.stride)
            network.set_submodule(name, PackedConv(module.weight, module.bias, padding, stride))


class PackedConv(nn.Module):
    """oneDNN would put the weights into its own layout again at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: list[int], stride: list[int]) -> None:
        super().__init__()
        self.bias, self._geometry = bias, (padding, stride, [1, 1], 1)
        any_input = [1, weight.shape[1], 32, 32]
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, any_input)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self._weight, self.bias, *self._geometry, "none", [], "")


def attend_in_chunks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(N, heads, length, width). torch's CPU attention kernel runs bf16 no faster than fp32; plain products do."""
    output = torch.empty_like(q)
    q, k, v = q * q.shape[3] ** -0.5, k.transpose(2, 3).contiguous(), v.contiguous()
    if q.shape[2] * k.shape[3] <= QUERIES_AT_ONCE**2 * 2:
        return (q @ k).softmax(dim=3) @ v
    for row, head in itertools.product(range(q.shape[0]), range(q.shape[1])):
        for queries, results in zip(*(each[row, head].split(QUERIES_AT_ONCE) for each in (q, output)), strict=True):
            results.copy_((queries @ k[row, head]).softmax(dim=1) @ v[row, head])
    return output


def _has_onednn_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
