"""Put the simulator in torch's place for a while."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from tests.simulated_cuda.calls import Calls
from tests.simulated_cuda.kernels import Kernels
from tests.simulated_cuda.machine import Machine
from tests.simulated_cuda.runtime import Runtime
from tests.simulated_cuda.simulator import Simulator


class BreachError(AssertionError):
    """CUDA's rules were broken, whether or not the error that said so was caught."""


@contextmanager
def simulate(machine: Machine | None = None) -> Iterator[Simulator]:
    """Raises BreachError on leaving if any rule was broken."""
    simulator = Simulator(machine or Machine())
    runtime = Runtime(simulator)
    with ExitStack() as patches:
        for name in dir(runtime):
            if not name.startswith("_"):
                patches.enter_context(patch.object(torch.cuda, name, getattr(runtime, name)))
        patches.enter_context(patch.object(torch.accelerator, "current_stream", runtime.current_stream))
        patches.enter_context(patch.object(torch.version, "cuda", simulator.machine.cuda))
        patches.enter_context(patch.object(torch, "compile", partial(_compile, simulator.machine)))
        patches.enter_context(_autocast_on_the_cpu())
        patches.enter_context(_in_new_threads(simulator))
        try:
            with Calls(simulator), Kernels(simulator):
                yield simulator
        finally:
            if simulator.breaches:
                raise BreachError("\n".join(simulator.breaches))


def _compile(machine: Machine, function: Any, **options: Any) -> Any:
    """Triton needs a real card. As in torch, a failure comes with the first call."""

    def fail(*arguments: Any) -> None:
        raise RuntimeError(machine.compile_error)

    return fail if machine.compile_error else function


def _autocast_on_the_cpu() -> Any:
    original = torch.autocast.__init__

    def translated(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        dtype = dtype or torch.get_autocast_dtype(device_type)
        original(self, "cpu" if device_type == "cuda" else device_type, dtype, *args, **kwargs)

    return patch.object(torch.autocast, "__init__", translated)


def _in_new_threads(simulator: Simulator) -> Any:
    """torch's modes belong to a thread. A subclass may replace `run`, so what calls `run` is wrapped."""
    original = threading.Thread._bootstrap_inner

    def simulated(thread: threading.Thread) -> None:
        with Calls(simulator), Kernels(simulator):
            original(thread)

    return patch.object(threading.Thread, "_bootstrap_inner", simulated)
