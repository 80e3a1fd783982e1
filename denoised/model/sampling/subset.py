"""Work on some rows of a batch."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from denoised.model.transfers import upload


class Subset:
    """It is false if it has no row, and costs no operation if it has all."""

    def __init__(self, is_member: list[bool], device: torch.device) -> None:
        self._is_member = is_member
        self._places = upload(np.flatnonzero(is_member), device) if self and not all(is_member) else None

    def __bool__(self) -> bool:
        return any(self._is_member)

    def of[Item](self, items: Sequence[Item]) -> list[Item]:
        return list(compress(items, self._is_member))

    def take(self, tensor: Tensor) -> Tensor:
        return tensor if self._places is None else tensor.index_select(0, self._places)

    def put(self, tensor: Tensor, values: Tensor) -> Tensor:
        return values if self._places is None else tensor.index_copy(0, self._places, values)
