"""Evaluate any number of rows with programs that each take a fixed number.

Libraries choose kernels by shape, and kernels round differently. Fixed shapes are what make a row's
bits independent of how many others there are.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

FEW_CALLS = 4

Program = Callable[[Tensor, Tensor], Tensor]


class Tiles:
    """With `lanes`, single threads each take their own rows and never wait for one another between layers."""

    def __init__(self, programs: dict[int, Program], lanes: int = 1) -> None:
        self.programs, self.lanes = programs, lanes

    @property
    def batch(self) -> int:
        """The rows that give every lane its largest tile."""
        return max(self.programs) * self.lanes

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        smallest = min(self.programs)
        tiles = math.ceil(len(x) / smallest)
        # A remainder that would leave half the lanes idle is better done by all threads together.
        remainder = tiles % self.lanes if tiles % self.lanes <= self.lanes // 2 else 0
        laned = (tiles - remainder) * smallest if self.lanes > 1 else 0
        outputs = [self.in_lanes(self.lanes, x[:laned], condition[:laned])] if laned else []
        if laned < len(x):
            outputs.append(self._in_turn(x[laned:], condition[laned:]))
        return joined(outputs)

    def in_lanes(self, lanes: int, x: Tensor, condition: Tensor) -> Tensor:
        smallest = min(self.programs)
        share = math.ceil(len(x) / smallest / lanes) * smallest
        return torch.cat(list(_lane_threads(lanes).map(self._in_turn, x.split(share), condition.split(share))))

    def _in_turn(self, x: Tensor, condition: Tensor) -> Tensor:
        outputs = []
        while rows := len(x):
            tile = self._tile_for(rows)
            outputs.append(self.programs[tile](first_rows(tile, x), first_rows(tile, condition))[:rows])
            x, condition = x[tile:], condition[tile:]
        return joined(outputs)

    def _tile_for(self, rows: int) -> int:
        """Padding a larger tile beats more than a few calls of a smaller one."""
        rows += -rows % min(self.programs)  # The smallest tile would pad them to this anyway.
        filled = max((size for size in self.programs if size <= rows), default=0)
        padded = min((size for size in self.programs if size > rows), default=filled)
        return filled if rows < FEW_CALLS * filled else padded


def keeps_rows_apart(program: Program, x: Tensor, condition: Tensor) -> bool:
    """Whether each row of a tile keeps its bits at the next position, and the first beside other neighbours."""
    expected = program(x, condition)
    moved = program(x.roll(1, dims=0), condition.roll(1, dims=0)).roll(-1, dims=0)
    # Padding and larger values: one or the other changes any statistic of the whole tile.
    firsts = (program(torch.cat([x[:1], scale * x[1:]]), condition)[0] for scale in (0, 3))
    return same_bits(moved, expected) and all(same_bits(first, expected[0]) for first in firsts)


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Of fp32 tensors. Unlike equality, it holds between NaNs."""
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


def first_rows(rows: int, tensor: Tensor) -> Tensor:
    """The first `rows` rows, padded with zeros if there are fewer."""
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing > 0 else tensor[:rows]


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@cache
def _lane_threads(lanes: int) -> ThreadPoolExecutor:
    def go_single_threaded() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line.
        torch.set_num_threads(1)

    return ThreadPoolExecutor(lanes, "lane", go_single_threaded)
