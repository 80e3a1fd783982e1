"""What every kind of data offers before it is brought to one size."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]  # (width, height)

_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "t10k", "val", "valid", "validation", "eval", "evaluation")
# What a split may be called, best first. Data with nothing held out is measured on its training split.
SPLITS = {"train": _TRAINING, "test": (*_HELD_OUT, *_TRAINING)}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(sorted(SPLITS['test'], key=len, reverse=True))})")


def around_split_word(name: str) -> tuple[str, str, str]:
    """What stands before the word for a split in a name, that word (if there is one), and what follows."""
    before, word, after, *_ = [*_SPLIT_WORD.split(name.lower(), maxsplit=1), "", ""]
    return before, word, after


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
