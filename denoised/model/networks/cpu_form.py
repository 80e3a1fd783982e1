"""A large network for a CPU, at any size: oneDNN's matrix products, with our kernels between them."""

import itertools
import math
from collections.abc import Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.fusion import Tuned, inference_copy
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.layers import Attention, Norm, Resnet, Upsample
from denoised.model.networks.packed import PackedConv, PackedGatedGelu, PackedLinear
from denoised.model.networks.strips import StripNorm, StripResnet, StripUpsample
from denoised.model.networks.transformer import CrossAttention, GatedGelu, PixelConv, SelfAttention

SCORES_AT_ONCE = 2**22  # They stay in the cache.


def cpu_form(
    original: nn.Module,
    dtype: torch.dtype,
    kernels: Kernels,
    small_blocks: Collection[str] = (),
    exact_scores: bool = False,
) -> Tuned:
    """A copy of the network in `dtype`, made a layer at a time.

    In `small_blocks`, named as modules are, the maps are too small to repay Winograd's larger weights.
    `exact_scores` is for a network whose attention needs them in fp32.
    """
    rounds_scores = dtype == torch.bfloat16 and not exact_scores

    def convert(name: str, module: nn.Module, is_small: bool) -> nn.Module:
        is_small = is_small or name in small_blocks
        if isinstance(module, Resnet) and module.resample is None and module.divisor == 1 and not is_small:
            module = StripResnet(module, kernels, dtype)
        elif isinstance(module, Upsample):
            return StripUpsample(module, kernels, dtype)
        elif isinstance(module, Norm) and name == "conv_norm_out":
            return StripNorm(module, kernels)
        elif isinstance(module, GatedGelu):
            return PackedGatedGelu(module.proj.weight.to(dtype), module.proj.bias.to(dtype))
        elif isinstance(module, nn.Linear | nn.Conv2d):
            return _packed(module, dtype)
        elif isinstance(module, Attention | SelfAttention | CrossAttention) and rounds_scores:
            module.attend = partial(attend_in_chunks, kernels)
        for child_name, child in module.named_children():
            module.add_module(child_name, convert(f"{name}.{child_name}" if name else child_name, child, is_small))
        return module

    return Tuned(convert("", inference_copy(original), is_small=False).to(dtype), dtype)


def _packed(layer: nn.Linear | nn.Conv2d, dtype: torch.dtype) -> nn.Module:
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    if isinstance(layer, nn.Linear | PixelConv):
        return PackedLinear(weight.flatten(1), bias)
    return PackedConv(weight, bias, int(layer.padding[0]), layer.stride[0])


def attend_in_chunks(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(N, heads, length, width). torch's CPU attention kernel runs bf16 no faster than fp32; plain products do."""
    width = q.shape[3]
    q = q * (width**-0.5 * math.log2(math.e))
    v = F.pad(v, (0, 8), value=1)  # So that the product also sums the weights. Eight keep its rows aligned.
    k = k - k.mean(dim=2, keepdim=True)  # It changes no weight, and smaller scores lose less when rounded.
    if k.shape[2] % 2:  # The kernel takes pairs. The further key has a value of zero.
        k, v = torch.cat([k, k[:, :, :1]], dim=2), F.pad(v, (0, 0, 0, 1))
    k = k.transpose(2, 3).contiguous()

    def weights(q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k
        return kernels.attention_weights(scores.flatten(0, -2).view(torch.int32)).view(scores.dtype).view_as(scores)

    if q.shape[:3].numel() * k.shape[3] <= SCORES_AT_ONCE:
        sums = weights(q, k) @ v
    else:
        sums, queries = v.new_empty(*q.shape[:3], v.shape[3]), max(SCORES_AT_ONCE // k.shape[3], 1)
        for head in itertools.product(range(len(q)), range(q.shape[1])):
            for chunk, place in zip(q[head].split(queries), sums[head].split(queries), strict=True):
                torch.mm(weights(chunk, k[head]), v[head], out=place)
    return sums[..., :width] / sums[..., -1:]
