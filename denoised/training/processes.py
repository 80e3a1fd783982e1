"""The processes that torchrun starts for one run. Without torchrun there is one."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from denoised.model.runtime import devices


def own_device(wanted: str) -> torch.device:
    visible = devices.visible(wanted)
    return visible[int(os.environ.get("LOCAL_RANK", 0)) % len(visible)]


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    devices.prepare(device)
    if "RANK" not in os.environ:
        yield
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    logging.getLogger("denoised").setLevel(logging.INFO if leads() else logging.WARNING)
    yield
    distributed.barrier()  # torchrun ends all processes if one fails in leaving, and the first may still be saving.
    gc.collect()  # A model that still held the group would keep its threads, which can abort the process as it exits.
    distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def sharing(device: torch.device) -> int:
    """How many use this device's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1


def leads() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def from_each[Value](value: Value) -> list[Value]:
    """In order of rank."""
    if not distributed.is_initialized():
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def any_of(*flags: bool, device: torch.device) -> list[bool]:
    """For each flag, whether any process has it set."""
    votes = torch.tensor(flags, dtype=torch.int32, device=device)
    if distributed.is_initialized():
        distributed.all_reduce(votes)
    return votes.bool().tolist()
