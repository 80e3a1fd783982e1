"""Keep the tensors of many rows in one, so that a step reads them all in one operation and writes them in few."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.transfers import upload

GROWTH = 2


class Plane:
    """One state's worth of a pool. It is written once, and its place is free again when nothing refers to it."""

    __slots__ = ("index", "pool")

    def __init__(self, pool: PlanePool, index: int) -> None:
        self.pool, self.index = pool, index

    def __del__(self) -> None:
        self.pool.free.append(self.index)


class PlanePool:
    """Only one thread may store planes. Any may read those that it holds."""

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.tensor = torch.empty(0, *shape, device=device)
        self.free: list[int] = []

    def store(self, *batches: Tensor) -> list[list[Plane]]:
        """The planes of each (N, C, H, W) batch. All have the same N."""
        rows = len(batches[0])
        if (missing := rows * len(batches) - len(self.free)) > 0:
            self._grow(GROWTH * (len(self.tensor) + missing))
        planes = [[Plane(self, self.free.pop()) for _ in range(rows)] for _ in batches]
        indices = upload(np.array([[plane.index for plane in each] for each in planes]), self.device)
        for places, batch in zip(indices, batches, strict=True):
            self.tensor.index_copy_(0, places, batch)
        return planes

    def _grow(self, capacity: int) -> None:
        old, new = self.tensor, self.tensor.new_empty(capacity, *self.shape)
        new[: len(old)] = old
        self.tensor = new
        # New places are taken last, since those that have been used are still in the processor's cache.
        self.free[:0] = reversed(range(len(old), capacity))


def gather(planes: Sequence[Plane]) -> Tensor:
    """A copy of planes of one pool, as (N, C, H, W)."""
    [pool] = {plane.pool for plane in planes}
    return pool.tensor.index_select(0, upload(np.array([plane.index for plane in planes]), pool.device))


def places_by_pool(planes: Sequence[Plane]) -> list[list[int]]:
    """The positions of those that can be gathered together."""
    places: dict[PlanePool, list[int]] = {}
    for place, plane in enumerate(planes):
        places.setdefault(plane.pool, []).append(place)
    return list(places.values())
