"""A network's kernels on a GPU: captured once, and replayed in one launch."""

from contextlib import ExitStack

import torch
from torch import Tensor

from denoised.model.runtime.tiles import Program, joined

WARM_UP_CALLS = 2


class Streams:
    """Tiles side by side, each on its own stream. They all run the kernels of one tile, and so give its bits."""

    def __init__(self, program: Program, tile: int, count: int) -> None:
        self._program, self._tile = program, tile
        self._streams = [torch.cuda.Stream() for _ in range(count)]

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        main, outputs = torch.cuda.current_stream(), []
        # The streams join even after an error, or the capture would end in another error that hides it.
        with ExitStack() as joins:
            for stream, *inputs in zip(self._streams, x.split(self._tile), condition.split(self._tile), strict=False):
                stream.wait_stream(main)
                joins.callback(main.wait_stream, stream)
                with torch.cuda.stream(stream):
                    outputs.append(self._program(*(each.clone() for each in inputs)))  # Kernels count on alignment.
        return joined(outputs)


class CudaGraph:
    def __init__(self, program: Program, x: Tensor, condition: Tensor, pool: torch.cuda._POOL_HANDLE) -> None:
        self._program = program  # The graph reads its weights.
        self._x, self._condition = x, condition
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool=pool):
            self._output = program(x, condition)

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        self._x.copy_(x)
        self._condition.copy_(condition)
        self._graph.replay()
        return self._output.clone()  # The next graph of its pool may overwrite it.


def graphs(program: Program, tile: int, x: Tensor, condition: Tensor) -> dict[int, Program]:
    """One for each whole number of tiles, up to the rows of the example, which becomes their input."""
    streams, pool = Streams(program, tile, len(x) // tile), torch.cuda.graph_pool_handle()
    for _ in range(WARM_UP_CALLS):  # Libraries allocate on first use, which a capture cannot hold.
        streams(x, condition)
    # The largest comes first, so that the others fit in its memory.
    return {rows: CudaGraph(streams, x[:rows], condition[:rows], pool) for rows in range(len(x), 0, -tile)}
