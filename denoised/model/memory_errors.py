"""Tell a failed allocation from other errors, on any device."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from denoised.errors import UserError

# Only torch's own GPU allocator raises OutOfMemoryError. Everything else says so in a RuntimeError's message.
_FAILED_ALLOCATION = re.compile(
    r"CUDA (driver )?error: out of memory|CU[A-Z]+_STATUS_\w*ALLOC(ATION)?_FAILED|std::bad_alloc|can't allocate memory"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, which leaves the device usable. Most other CUDA errors do not."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_FAILED_ALLOCATION.search(str(error)))


@contextmanager
def explain_out_of_memory(message: str) -> Iterator[None]:
    """Turn a lack of memory into a UserError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(message) from error
        raise


def no_room_for_model(device: torch.device) -> str:
    return (
        f"{device} has too little free memory for this model; stop what else uses it, serve fewer models on it,"
        " or choose another with DENOISED_DEVICE"
    )
