"""Winograd convolutions of large maps on a CPU, a strip of rows at a time, so that the tiles stay in the cache."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.fusion import FoldedNorm
from denoised.model.networks.kernels import CONVOLUTION, UPSAMPLING, Kernels, Winograd
from denoised.model.networks.layers import Norm, Resnet, Upsample
from denoised.model.networks.packed import PackedConv

TILES_IN_A_STRIP = 1024

Bordering = Callable[[Tensor], Tensor]  # From some rows of a map to what is convolved, with a border of zeros.
Residual = Callable[[slice], Tensor]  # What is added to some rows of the output.


class StripConv(nn.Module):
    """A 3×3 convolution of one (height, width, channels) map."""

    def __init__(self, conv: nn.Module, winograd: Winograd, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        assert isinstance(conv, nn.Conv2d) and conv.bias is not None
        self._step, self._channels = winograd.step, conv.out_channels
        self._split, self._join = {
            CONVOLUTION: (kernels.split_for_convolution, kernels.join_for_convolution),
            UPSAMPLING: (kernels.split_for_upsampling, kernels.join_for_upsampling),
        }[winograd]
        along_one_axis = torch.tensor(winograd.weights, dtype=torch.float32)
        transform = torch.kron(along_one_axis, along_one_axis)
        weight = (transform @ conv.weight.reshape(-1, 9).T).to(dtype).view(-1, conv.in_channels, 1, 1)
        bias = torch.zeros(len(transform), conv.out_channels, dtype=dtype)
        bias[len(along_one_axis) + 1] = conv.bias  # Every output adds this product once.
        self.multiply = PackedConv(weight, bias.flatten(), groups=len(transform))

    def forward(self, x: Tensor, bordering: Bordering, residual: Residual | None = None) -> Tensor:
        (height, width, _), scale = x.shape, 2 // self._step
        output = x.new_empty(scale * height, scale * width, self._channels)
        rows = self._step * max(TILES_IN_A_STRIP * self._step // width, 1)
        for top in range(0, height, rows):
            bottom = min(top + rows, height)
            # Within the map, the neighbouring rows take the place of the border.
            above, below = int(top > 0), int(bottom < height)
            bordered = bordering(x[top - above : bottom + below])
            place = slice(scale * top, scale * bottom)
            strip = self._convolve(bordered[above : len(bordered) - below])[: scale * (bottom - top), : scale * width]
            if residual is None:
                output[place] = strip
            else:
                torch.add(strip, residual(place), out=output[place])
        return output

    def _convolve(self, bordered: Tensor) -> Tensor:
        odd_height, odd_width = (side % self._step for side in bordered.shape[:2])
        if odd_height or odd_width:
            bordered = F.pad(bordered, (0, 0, 0, odd_width, 0, odd_height))
        tiles = self._split(bordered.unflatten(1, (-1, self._step)).unflatten(0, (-1, self._step)))
        products = _maps(self.multiply(_batch([tiles.flatten(2)])))[0]
        return self._join(products.unflatten(2, (-1, self._channels))).flatten(2, 3).flatten(0, 1)


class StripResnet(nn.Module):
    """Normalising and activating happen strip by strip, and so does adding the shortcut."""

    def __init__(self, resnet: Resnet, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        self._kernels, self._columns, self._modulates = kernels, resnet.columns, resnet.modulates
        self._norms = FoldedNorm(resnet.norm1), FoldedNorm(resnet.norm2)  # Not as submodules, so they stay in fp32.
        self.conv1, self.conv2 = (StripConv(conv, CONVOLUTION, kernels, dtype) for conv in (resnet.conv1, resnet.conv2))
        self.conv_shortcut = resnet.conv_shortcut

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        outputs = []
        for row, each in enumerate(_maps(x)):
            time = None if condition is None else condition[row : row + 1, self._columns]
            offset, modulation = (None, time) if self._modulates else (time, None)
            h = self.conv1(each, _activation(self._kernels, self._norms[0], each))
            activation = _activation(self._kernels, self._norms[1], h, offset, modulation)
            outputs.append(self.conv2(h, activation, partial(self._shortcut, each)))
        return _batch(outputs)

    def _shortcut(self, x: Tensor, rows: slice) -> Tensor:
        return _maps(self.conv_shortcut(_batch([x[rows]])))[0]


class StripNorm(nn.Module):
    """The last norm of a network, with its activation."""

    columns = None  # Only a tuned table modulates this norm, and networks in strips have none.

    def __init__(self, norm: Norm, kernels: Kernels) -> None:
        super().__init__()
        assert norm.columns is None
        self._activation = partial(_activation, kernels, FoldedNorm(norm))

    def forward(self, x: Tensor, modulation: None = None) -> Tensor:
        maps, rows = _maps(x), max(4 * TILES_IN_A_STRIP // x.shape[3], 1)
        outputs = torch.empty_like(maps)
        for each, output in zip(maps, outputs, strict=True):
            activation = self._activation(each)
            for strip, place in zip(each.split(rows), output.split(rows), strict=True):
                place.copy_(activation(strip)[1:-1, 1:-1])
        return outputs.permute(0, 3, 1, 2)


class StripUpsample(nn.Module):
    def __init__(self, upsample: Upsample, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv = StripConv(upsample.conv, UPSAMPLING, kernels, dtype)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return _batch([self.conv(each, partial(F.pad, pad=(0, 0, 1, 1, 1, 1))) for each in _maps(x)])


def _activation(
    kernels: Kernels, norm: FoldedNorm, x: Tensor, offset: Tensor | None = None, modulation: Tensor | None = None
) -> Bordering:
    mean, square = (kernels.row_sums(x).sum(dim=0) / (x.shape[0] * x.shape[1])).split(1)
    gain, shift = norm.gain_and_shift(mean, square, offset, modulation)
    return lambda rows: kernels.activate(rows, gain[0], shift[0])


def _maps(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _batch(maps: list[Tensor]) -> Tensor:
    """One map is not copied."""
    return (maps[0][None] if len(maps) == 1 else torch.stack(maps)).permute(0, 3, 1, 2)
