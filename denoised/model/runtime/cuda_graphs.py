"""A network's kernels on a GPU: captured once, and replayed in one launch."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from denoised.model.runtime.tiles import Program


class CudaGraph:
    def __init__(self, program: Program, x: Tensor, condition: Tensor, pool: "torch.cuda._POOL_HANDLE") -> None:
        self._program = program  # The graph reads its weights.
        self._x, self._condition = x.clone(), condition.clone()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries allocate on first use, which a capture cannot hold.
            for _ in range(3):
                program(self._x, self._condition)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # After a capture that fails, torch would stay on the capture's stream.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self._graph, pool=pool):
            self._output = program(self._x, self._condition)

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        self._x.copy_(x)
        self._condition.copy_(condition)
        self._graph.replay()
        return self._output.clone()  # The next graph of its pool may overwrite it.


def graphs(
    program: Program, sizes: Iterable[int], example: Callable[[int], tuple[Tensor, Tensor]]
) -> dict[int, Program]:
    """One for each number of rows. The largest comes first, so that the others fit in its memory."""
    pool = torch.cuda.graph_pool_handle()
    return {size: CudaGraph(program, *example(size), pool) for size in sorted(sizes, reverse=True)}
