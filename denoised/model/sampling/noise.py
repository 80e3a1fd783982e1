"""Each image's own noise: the draws of torch's CPU generator from its seed, as diffusers makes them."""

import math
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

VALUES_AT_ONCE = 2**14
_BLOCK = 16  # torch makes normal values in blocks. Only draws of whole blocks come out the same when made together.

_drawer = ThreadPoolExecutor(1, "noise")


class Noise:
    """Draw 0 is the starting noise, and there are `draws` in all. Each is the same whenever it is asked for."""

    def __init__(self, seed: int, shape: tuple[int, int, int], draws: int) -> None:
        self._seed, self._shape, self._draws = seed, shape, draws
        values = math.prod(shape)
        self._draws_at_once = max(VALUES_AT_ONCE // values, 1) if values % _BLOCK == 0 else 1
        self._generator, self._drawn = torch.Generator().manual_seed(seed), 0
        self._ready: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def take(self, number: int) -> np.ndarray:
        with self._lock:
            if number < self._drawn and number not in self._ready:  # A step is being taken again.
                self._generator.manual_seed(self._seed)
                self._drawn = 0
            while number not in self._ready:
                self._ready.clear()
                self._draw(1)
            return self._ready.pop(number)

    @property
    def is_running_low(self) -> bool:
        return len(self._ready) < self._draws_at_once and self._drawn < self._draws

    def top_up(self) -> None:
        with self._lock:
            if self.is_running_low:
                self._draw(min(self._draws_at_once, self._draws - self._drawn))

    def _draw(self, count: int) -> None:
        draws = torch.randn(count, *self._shape, generator=self._generator).numpy()
        self._ready.update(enumerate(draws, self._drawn))
        self._drawn += count


def draw_ahead(noises: Iterable[Noise]) -> None:
    """On another thread, so that the next steps find their noise ready."""
    if low := [noise for noise in noises if noise.is_running_low]:
        _drawer.submit(_top_up, low)


def _top_up(noises: list[Noise]) -> None:
    for noise in noises:
        noise.top_up()
