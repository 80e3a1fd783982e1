"""The passes over memory between a large network's matrix products. Each works at any size, so is compiled once.

A map is (height, width, channels) here. Sums are in fp32, whatever the map's own type.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Matrix = tuple[tuple[float, ...], ...]


class Winograd(NamedTuple):
    """Two outputs of a three-tap filter from few products (Lavin & Gray 2016), used along both axes of a map."""

    step: int  # From one tile's inputs to the next one's.
    inputs: Matrix
    weights: Matrix
    outputs: Matrix


# 16 products for a 2×2 tile of outputs, in place of 36.
CONVOLUTION = Winograd(
    step=2,
    inputs=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    weights=((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
    outputs=((1, 1, 1, 0), (0, 1, -1, -1)),
)
# Of a doubled map, a tile's middle inputs are equal, which leaves 9.
UPSAMPLING = Winograd(
    step=1,
    inputs=((1, -1, 0), (0, 1, 0), (0, -1, 1)),
    weights=((1, 0, 0), (1, 1, 1), (0, 0, 1)),
    outputs=((1, 1, 0), (0, 1, 1)),
)


def row_sums(x: Tensor) -> Tensor:
    """Of the values and of their squares: (height, 2, channels)."""
    h = x.float()
    return torch.stack([h.sum(dim=1), (h * h).sum(dim=1)], dim=1)


def activate(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """The result has a border of zeros."""
    silu = F.silu if x.dtype == torch.float32 else _rough_silu
    h = silu(x.float() * gain + shift).to(x.dtype)
    for axis in (1, 0):  # F.pad would compile to a test at every element.
        zeros = torch.zeros_like(h.narrow(axis, 0, 1))
        h = torch.cat([zeros, h, zeros], dim=axis)
    return h


def split_tiles(winograd: Winograd, cells: Tensor) -> Tensor:
    """A bordered map as (rows, step, columns, step, channels) -> (tile rows, tile columns, products, channels)."""
    places = [divmod(place, winograd.step) for place in range(len(winograd.inputs))]
    rows, columns = (cells.shape[axis] - places[-1][0] for axis in (0, 2))
    window = [[cells[i : i + rows, k, j : j + columns, m].float() for j, m in places] for i, k in places]
    return torch.stack([each.to(cells.dtype) for row in _transformed(winograd.inputs, window) for each in row], dim=2)


def join_tiles(winograd: Winograd, products: Tensor) -> Tensor:
    """(tile rows, tile columns, products, channels) -> a map as (tile rows, 2, tile columns, 2, channels)."""
    side = len(winograd.inputs)
    window = [[products[:, :, i * side + j].float() for j in range(side)] for i in range(side)]
    tile = _transformed(winograd.outputs, window)
    return torch.stack([torch.stack([each.to(products.dtype) for each in row], dim=2) for row in tile], dim=1)


def attention_weights(pairs: Tensor) -> Tensor:
    """2 to the power of each score less its row's greatest: softmax in base 2, but for the division by the sum.

    Scores and weights are bf16, viewed two to an int32, which halves the time. A bf16 is the top half of an fp32.
    """
    low, high = (pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)
    greatest = torch.maximum(low, high).amax(dim=1, keepdim=True)

    def bits_of_weight(scores: Tensor) -> Tensor:
        """Read as bits, a biased exponent is nearly its own power (Schraudolph 1999). A parabola leaves 0.3%."""
        exponent = F.relu(scores - (greatest - 127))
        fraction = exponent - exponent.floor()
        return (128 * exponent + (fraction * (43.97 * fraction - 43.97) + 0.5)).to(torch.int32)

    return bits_of_weight(low) | (bits_of_weight(high) << 16)


class Kernels(NamedTuple):
    """As they are written, or compiled."""

    row_sums: Callable[..., Tensor] = row_sums
    activate: Callable[..., Tensor] = activate
    split_for_convolution: Callable[..., Tensor] = partial(split_tiles, CONVOLUTION)
    join_for_convolution: Callable[..., Tensor] = partial(join_tiles, CONVOLUTION)
    split_for_upsampling: Callable[..., Tensor] = partial(split_tiles, UPSAMPLING)
    join_for_upsampling: Callable[..., Tensor] = partial(join_tiles, UPSAMPLING)
    attention_weights: Callable[..., Tensor] = attention_weights


def examples(dtype: torch.dtype) -> dict[str, tuple[Tensor, ...]]:
    """Arguments of a typical size, from which the compiler decides how to share each loop among threads."""
    zeros = partial(torch.zeros, dtype=dtype)
    return {
        "row_sums": (zeros(512, 384, 128),),
        "activate": (zeros(10, 384, 128), torch.zeros(128), torch.zeros(128)),
        "split_for_convolution": (zeros(5, 2, 193, 2, 128),),
        "join_for_convolution": (zeros(4, 192, 16, 128),),
        "split_for_upsampling": (zeros(6, 1, 194, 1, 128),),
        "join_for_upsampling": (zeros(4, 192, 9, 128),),
        "attention_weights": (torch.zeros(512, 2048, dtype=torch.int32),),
    }


def _rough_silu(x: Tensor) -> Tensor:
    """Within 0.00003, in half the time: exp(y) is exp(y / 32), which is near a cubic, squared five times."""
    y = F.relu(24 - x) * (1 / 32) - 24 / 32
    power = 1 + y * (1 + y * (1 / 2 + y * (1 / 6)))
    for _ in range(5):
        power = power * power
    return x / (1 + power)


def _transformed(matrix: Matrix, window: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """matrix · window · matrixᵀ."""
    columns = [[_signed_sum(signs, column) for signs in matrix] for column in zip(*window, strict=True)]
    return [[_signed_sum(signs, row) for signs in matrix] for row in zip(*columns, strict=True)]


def _signed_sum(signs: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    first, *others = (term if sign > 0 else -term for sign, term in zip(signs, terms, strict=True) if sign)
    return sum(others, first)
