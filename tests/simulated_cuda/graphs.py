"""CUDA graphs: a replay repeats the captured operators on the captured memory, and runs none of the caller's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from tests.simulated_cuda.calls import tensors_in
from tests.simulated_cuda.simulator import Simulator, card_of


class _Launch(NamedTuple):
    operator: OpOverload
    args: tuple
    kwargs: dict
    outputs: dict[int, Tensor]  # The tensors that it made, by their place among its results.


class Graph:
    def __init__(self) -> None:
        self._launches: list[_Launch] = []
        self.unjoined: set[object] = set()  # Streams that have entered its capture, and not been waited for.

    def record(self, operator: OpOverload, args: tuple, kwargs: dict, result: Any, made: list[Tensor]) -> None:
        if torch.Tag.inplace_view in operator.tags:  # It changes a shape, and launches nothing.
            return
        outputs = {i: out.detach() for i, out in enumerate(tensors_in(result)) if any(out is new for new in made)}
        self._launches.append(_Launch(operator, *tree_map_only(Tensor, _as_captured, (args, kwargs)), outputs))

    def replay(self) -> None:
        with _unsimulated():
            for operator, args, kwargs, outputs in self._launches:
                results = list(tensors_in(operator(*args, **kwargs)))
                for index, output in outputs.items():
                    output.copy_(results[index])

    def spoil_outputs(self) -> None:
        """A real capture computes nothing, so its results must not be read before a replay."""
        with _unsimulated():
            for launch in self._launches:
                for output in filter(torch.is_floating_point, launch.outputs.values()):
                    output.fill_(torch.nan)


@contextmanager
def capture(simulator: Simulator, graph: Graph) -> Iterator[None]:
    simulator.capturing, simulator.thread.graph = True, graph
    try:
        yield
    finally:
        simulator.capturing, simulator.thread.graph = False, None
        if graph.unjoined:
            simulator.breach(RuntimeError("CUDA error: capturing stream has unjoined work"))
    graph.spoil_outputs()


def _as_captured(tensor: Tensor) -> Tensor:
    """A graph keeps the address of what is on the device, and the value of a scalar from the host."""
    return tensor.detach() if card_of(tensor) else tensor.clone()


@contextmanager
def _unsimulated() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
