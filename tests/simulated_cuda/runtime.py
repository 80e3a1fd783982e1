"""What stands in for `torch.cuda`. Each public attribute replaces the one of the same name."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from tests.simulated_cuda import graphs
from tests.simulated_cuda.simulator import Card, Simulator

Device = torch.device | str | int | None


class Stream:
    """Every operator has ended when it returns, so waiting matters only to the rules of a capture."""

    def __init__(self, simulator: Simulator, is_main: bool = False) -> None:
        self._simulator, self._is_main = simulator, is_main

    def wait_stream(self, other: Stream) -> None:
        if graph := self._simulator.thread.graph:
            if self._is_main:
                graph.unjoined.discard(other)
            else:
                graph.unjoined.add(self)

    def is_capturing(self) -> bool:
        return self._simulator.thread.graph is not None


class Event:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._number = simulator, 0

    def record(self, stream: Stream) -> None:
        self._number = self._simulator.events = self._simulator.events + 1
        self._launches = len(self._simulator.thread.launches)

    def query(self) -> bool:
        return self._number <= self._simulator.events_passed

    def synchronize(self) -> None:
        simulator = self._simulator
        simulator.refuse_in_capture("waiting for an event")
        simulator.events_passed = max(simulator.events_passed, self._number)
        if len(simulator.thread.launches) == self._launches:
            simulator.thread.waits.append("the latest event")


class Runtime:
    CUDAGraph = graphs.Graph

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    def Event(self, **options: Any) -> Event:
        return Event(self._simulator)

    def Stream(self) -> Stream:
        return Stream(self._simulator)

    def graph_pool_handle(self) -> object:
        return object()

    def _with_context(self, device: Device) -> Card:
        card = self._simulator.card(device)
        card.make_context()
        return card

    def init(self) -> None:
        self._simulator.start()

    def is_available(self) -> bool:
        try:
            self._simulator.start()
        except RuntimeError, AssertionError:
            return False
        return True

    def device_count(self) -> int:
        """torch asks NVML, which counts cards that CUDA cannot use."""
        return len(self._simulator.cards)

    def get_arch_list(self) -> list[str]:
        return list(self._simulator.machine.kernels)

    def get_device_name(self, device: Device = None) -> str:
        return self._simulator.card(device).name

    def get_device_capability(self, device: Device = None) -> tuple[int, int]:
        card = self._simulator.card(device)
        return card.major, card.minor

    def get_device_properties(self, device: Device = None) -> SimpleNamespace:
        card = self._simulator.card(device)
        return SimpleNamespace(
            name=card.name,
            major=card.major,
            minor=card.minor,
            total_memory=card.capacity,
            multi_processor_count=self._simulator.machine.multiprocessors,
        )

    def current_device(self) -> int:
        return self._simulator.card().device.index

    def set_device(self, device: Device) -> None:
        self._simulator.thread.current = self._with_context(device).device.index

    def synchronize(self, device: Device = None) -> None:
        self._with_context(device)
        self._simulator.refuse_in_capture("synchronize")
        self._simulator.thread.waits.append("synchronize")

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        card = self._with_context(device)
        return card.capacity - card.allocated, card.capacity

    def memory_allocated(self, device: Device = None) -> int:
        return self._simulator.card(device).allocated

    def max_memory_allocated(self, device: Device = None) -> int:
        return self._simulator.card(device).peak

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        card = self._simulator.card(device)
        card.peak = card.allocated

    def empty_cache(self) -> None:
        """Nothing is cached: a storage's memory is free as soon as the storage is."""

    def current_stream(self, device: Device = None) -> Stream:
        return Stream(self._simulator, is_main=True)

    def stream(self, stream: Stream) -> AbstractContextManager:
        return nullcontext()

    def is_current_stream_capturing(self) -> bool:
        return self._simulator.thread.graph is not None

    def graph(self, graph: graphs.Graph, **options: Any) -> AbstractContextManager:
        return graphs.capture(self._simulator, graph)
