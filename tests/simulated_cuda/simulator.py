"""The state of a simulated machine: its cards, which storages are on them, and the rules broken so far."""

import sys
import threading
import traceback
from typing import NoReturn

import torch
from torch import Tensor

from tests.simulated_cuda.machine import BREACH, CONTEXT, Machine


class Card:
    def __init__(self, index: int, machine: Machine) -> None:
        self.device = torch.device("cuda", index)
        self.name = f"Simulated GPU {machine.cards[index]}"
        self.major, self.minor = map(int, machine.cards[index].split("."))
        self.has_kernels = any(map(self._runs, machine.kernels))
        self.has_context = False
        self.capacity, self.allocated, self.peak = machine.memory, 0, 0
        self._lock = threading.RLock()  # The collector may free a storage while this thread holds it.

    def _runs(self, kernel: str) -> bool:
        kind, version = kernel.split("_")
        major, minor = divmod(int(version), 10)
        return (major, minor) <= (self.major, self.minor) and (kind == "compute" or major == self.major)

    def make_context(self) -> None:
        if not self.has_context:
            self.has_context = True
            print(CONTEXT, self.device, file=sys.stderr, flush=True)

    def hold(self, tensor: Tensor) -> None:
        """Put a new tensor's storage on this card until it is freed."""
        self.make_context()
        storage = tensor.untyped_storage()
        with self._lock:
            if self.allocated + storage.nbytes() > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
            self.allocated += storage.nbytes()
            self.peak = max(self.peak, self.allocated)
        storage.allocation = _Allocation(self, storage.nbytes())

    def release(self, size: int) -> None:
        with self._lock:
            self.allocated -= size


class _Allocation:
    """An attribute of a storage, which torch keeps for as long as any tensor uses that storage."""

    def __init__(self, card: Card, size: int) -> None:
        self.card, self.size = card, size

    def __del__(self) -> None:
        self.card.release(self.size)


def card_of(tensor: Tensor) -> Card | None:
    """None for the host."""
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation and allocation.card


def is_pinned(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "pinned", False)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.launches: list[str] = []  # The kernels, copies and graph replays that this thread has asked for.
        self.waits: list[str] = []  # Those for which it waited until the device had nothing left to do.

    current = 0  # What `torch.cuda.set_device` chose.
    place: Card | None = None  # Where the torch call in progress makes its tensors.
    transferring = False  # Whether that call moves a tensor to `place` from elsewhere.
    non_blocking = False  # Whether it was asked not to wait.
    graph = None  # The graph that this thread is capturing.


class Simulator:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.cards = [Card(index, machine) for index in range(len(machine.cards) if machine.cuda else 0)]
        self.thread = _ThreadState()
        self.capturing = False  # In any thread: by default a capture forbids waiting in all of them.
        self.breaches: list[str] = []
        self.events = self.events_passed = 0  # The device passes an event only when the host waits for it.

    def start(self) -> None:
        """Fail as `torch.cuda.init` does."""
        machine = self.machine
        if not machine.cuda:
            raise AssertionError("Torch not compiled with CUDA enabled")
        if not self.cards:
            raise RuntimeError("No CUDA GPUs are available")
        if machine.driver_error:
            raise RuntimeError(machine.driver_error)
        major, minor = map(int, machine.driver.split("."))
        if major < int(machine.cuda.split(".")[0]):
            raise RuntimeError(
                f"The NVIDIA driver on your system is too old (found version {1000 * major + 10 * minor})."
            )

    def card(self, device: torch.device | str | int | None = None) -> Card:
        self.start()
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = self.thread.current if index is None else index
        if index >= len(self.cards):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return self.cards[index]

    def breach(self, error: Exception) -> NoReturn:
        """Raise what CUDA would, and keep a record that no `except` can undo."""
        callers = [frame for frame in traceback.extract_stack() if not _is_machinery(frame.filename)]
        self.breaches.append(f"{error} ({callers[-1].filename}:{callers[-1].lineno})")
        print(BREACH, self.breaches[-1], file=sys.stderr, flush=True)
        raise error

    def refuse_in_capture(self, action: str) -> None:
        if self.capturing:
            self.breach(
                torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing: {action}")
            )


def _is_machinery(file: str) -> bool:
    return "/torch/" in file or "/simulated_cuda/" in file
