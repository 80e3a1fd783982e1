"""Rewrite a network for inference: the same function from fewer multiplications and passes over memory."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from denoised.model.networks.deferred import read_deferred
from denoised.model.networks.kernels import CONVOLUTION
from denoised.model.networks.layers import Attention, Norm, Resnet, Upsample
from denoised.model.networks.transformer import CrossAttention

WINOGRAD_FROM_HEIGHT = 16  # On smaller maps, reading the larger weights costs more than it saves.


class Tuned(nn.Module):
    """fp32 in and out; `dtype`, channels-last and fused within. Conditions come from the original U-Net."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        """`network` is already a faster form, in `dtype`."""
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, x: Tensor, *condition: Tensor) -> Tensor:
        x = x.to(self.dtype, memory_format=torch.channels_last)
        return self.network(x, *condition).float().contiguous()


def fused(original: nn.Module, dtype: torch.dtype, for_compiler: bool = False) -> Tuned:
    """A copy of any network of our layers, for any device."""
    network = inference_copy(original)
    on_cpu = next(original.parameters()).device.type == "cpu"
    for name, module in list(network.named_modules()):
        if isinstance(module, Upsample):
            network.set_submodule(name, SubpixelUpsample(module))
        if isinstance(module, Attention) and on_cpu:
            module.attend = attend_by_products
        if isinstance(module, Resnet) and for_compiler and on_cpu:
            module.conv1, module.conv2 = WinogradConv(module.conv1), WinogradConv(module.conv2)
    read_deferred(network.to(dtype))
    network.requires_grad_(False).to(memory_format=torch.channels_last)
    if for_compiler:
        fold_norms(network, original)  # The original's are still in fp32.
    return Tuned(network, dtype)


def inference_copy(original: nn.Module) -> nn.Module:
    """Without what only makes conditions. It shares the original's weights until it converts them."""
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in original.parameters()}
    network = copy.deepcopy(original, shared | {id(buffer): buffer for buffer in original.buffers()})
    for module in list(network.modules()):
        if isinstance(module, CrossAttention):
            del module.to_k, module.to_v
        if isinstance(module, Resnet):
            del module.time_emb_proj
    return network


class SubpixelUpsample(nn.Module):
    """Nearest-neighbour doubling and a 3×3 convolution, as four 2×2 convolutions of the small map."""

    def __init__(self, upsample: Upsample) -> None:
        super().__init__()
        weight, bias = upsample.conv.weight, upsample.conv.bias
        assert bias is not None
        # Of three neighbouring rows in the doubled map, two are the same row of the small one.
        folds = weight.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])
        self.weight = nn.Parameter(torch.cat([rows @ weight @ columns.T for rows in folds for columns in folds]))
        self.bias = nn.Parameter(bias.repeat(4))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        phases = _nhwc(F.conv2d(x, self.weight, self.bias, padding=1)).chunk(4, dim=3)
        rows = [
            torch.stack([phases[2 * i + j][:, i : i + height, j : j + width] for j in (0, 1)], dim=3) for i in (0, 1)
        ]
        return _nchw(torch.stack(rows, dim=2).flatten(3, 4).flatten(1, 2))


class WinogradConv(nn.Module):
    """A 3×3 convolution that gets two rows from four 1×3 ones, not six (F(2, 3); Lavin & Gray 2016).

    It pays only when a compiler fuses the sums into the operations on either side.
    """

    def __init__(self, direct: nn.Module) -> None:
        super().__init__()
        assert isinstance(direct, nn.Conv2d) and direct.bias is not None
        self.direct = direct
        transform = direct.weight.new_tensor(CONVOLUTION.weights)
        self.weight = nn.Parameter(torch.cat((transform @ direct.weight).split(1, dim=2)))
        self.bias = nn.Parameter(torch.cat([direct.bias * share for share in (0, 1, 0, 0)]))

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        if height < WINOGRAD_FROM_HEIGHT or height % 2:
            return self.direct(x)
        padded = stored(F.pad(_nhwc(x), (0, 0, 0, 0, 1, 1)))
        d0, d1, d2, d3 = (padded[:, row : row + height : 2] for row in range(4))
        sums = _nchw(torch.cat([d0 - d2, d1 + d2, d2 - d1, d1 - d3], dim=3))
        m0, m1, m2, m3 = _nhwc(F.conv2d(sums, self.weight, self.bias, padding=(0, 1), groups=4)).chunk(4, dim=3)
        return _nchw(torch.stack([m0 + m1 + m2, m1 - m2 - m3], dim=2).flatten(1, 2))


class FoldedNorm(nn.Module):
    """`Norm` as one pass for each channel's moments and one multiply-add, with the conditioning folded in."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.groups, self.eps = (norm.num_groups, -1), norm.eps
        self.weight, self.bias, self.columns = norm.weight, norm.bias, norm.columns

    def forward(
        self, x: Tensor, offset: Tensor | None = None, modulation: Tensor | None = None, silu: bool = True
    ) -> Tensor:
        h = x.float()
        mean, square = stored(h.mean(dim=(2, 3))), stored((h * h).mean(dim=(2, 3)))
        gain, shift = self.gain_and_shift(mean, square, offset, modulation)

        def apply(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
            h = _nhwc(x).float() * gain[:, None, None] + shift[:, None, None]
            return _nchw((F.silu(h) if silu else h).to(x.dtype))

        if x.requires_grad:  # Computing this again for the gradient is quicker than keeping it in fp32.
            return checkpoint(apply, x, stored(gain), stored(shift), use_reentrant=False)
        return apply(x, stored(gain), stored(shift))

    def gain_and_shift(
        self, mean: Tensor, square: Tensor, offset: Tensor | None, modulation: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """From each channel's mean and mean square. All are (N, C)."""
        if offset is not None:
            mean, square = mean + offset, square + offset * (2 * mean + offset)
        mean, square = (m.unflatten(1, self.groups).mean(dim=2, keepdim=True) for m in (mean, square))
        gain = self.weight.view(self.groups) * torch.rsqrt((square - mean * mean).clamp_min(0) + self.eps)
        gain, shift = gain.flatten(1), (self.bias.view(self.groups) - mean * gain).flatten(1)
        if offset is not None:
            shift = shift + offset * gain
        if modulation is not None:
            scale, extra = modulation.chunk(2, dim=1)
            gain, shift = gain * (1 + scale), shift * (1 + scale) + extra
        return gain, shift


def fold_norms(network: nn.Module, original: nn.Module) -> None:
    """Give `network` the norms of `original` in the form that compiles best, for training as for serving."""
    for name, norm in list(original.named_modules()):
        if isinstance(norm, Norm):
            network.set_submodule(name, FoldedNorm(norm))


def attend_by_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Plain products beat torch's CPU attention kernel, while the matrix of scores stays small."""
    if q.shape[1] * q.shape[2] ** 2 > 2**21:
        return F.scaled_dot_product_attention(q, k, v)
    scores = (q @ k.transpose(2, 3)).float() * q.shape[3] ** -0.5
    return scores.softmax(dim=3).to(v.dtype) @ v


class _Stored(torch.autograd.Function):
    """Makes the compiler keep a tensor, and its gradient, in memory rather than compute it at each use."""

    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return torch.ops.prims.inductor_force_stride_order(x, torch.empty(x.shape, device="meta").stride())

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return _Stored.forward(context, gradient)


def stored(x: Tensor) -> Tensor:
    import torch._inductor.inductor_prims  # noqa: F401  Slow to import, and only compiling needs it.

    return _Stored.apply(x)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
