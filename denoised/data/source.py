"""What every kind of data offers before it is brought to one size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]  # (width, height)

_TRAINING = ("train", "training")
# What a split may be called, best first. Data with nothing held out is measured on its training split.
SPLITS = {"train": _TRAINING, "test": ("test", "testing", "t10k", "val", "valid", "validation", "eval", *_TRAINING)}


@dataclass(frozen=True)
class Source:
    description: str
    sizes: Sequence[Size]  # Of each picture, or one for all.
    count: int
    channels: int
    labels: Sequence[str] | Sequence[int] | None
    value_range: tuple[float, float] | None  # Lowest and highest of the whole set, if deeper than 8 bits.
    # (index, size, channels) -> (H, W, channels): 0 to 1, or in the data's own units with a `value_range`.
    read: Callable[[int, Size, int], np.ndarray]
