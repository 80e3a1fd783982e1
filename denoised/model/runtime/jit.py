"""Compile a network in this process: for a GPU, or with its gradient."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from denoised.files import cache_dir
from denoised.model.memory_errors import is_out_of_memory
from denoised.model.networks.fusion import Tuned, fold_norms
from denoised.model.runtime.compiled_library import CompileError
from denoised.model.runtime.tiles import Program

MOST_COMPILED_SHAPES = 256  # torch counts every model's tiles together, and by default stops at eight.


def compiled(network: Program, device: torch.device) -> Program:
    """It compiles when it is first called with each shape. On a GPU it raises CompileError if that fails."""
    if device.type == "cpu":
        return torch.compile(network, dynamic=False)
    # torch's own folder does not outlast a container.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir() / "gpu-kernels")
    torch.compiler.config.recompile_limit = MOST_COMPILED_SHAPES
    torch._dynamo.config.optimize_ddp = False  # It would split the graph that was checked into others.
    # Otherwise the compiler chooses among kernels by timing them, and they round differently.
    program = torch.compile(network, fullgraph=True, dynamic=False, options={"deterministic": True})

    def call(x: Tensor, condition: Tensor) -> Tensor:
        with explain_compile_errors():
            return program(x, condition)

    return call


def with_folded_norms(tuned: Tuned, original: nn.Module) -> Tuned:
    """A copy that shares its weights. Only when compiled are these norms faster."""
    shared = {id(tensor): tensor for tensor in (*tuned.parameters(), *tuned.buffers())}
    folded = copy.deepcopy(tuned, shared)
    fold_norms(folded.network, original)
    return folded


@contextmanager
def explain_compile_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch, Triton and the C compiler have no kind of error in common.
        if is_out_of_memory(error) or isinstance(error, CompileError):
            raise
        raise CompileError(f"the compiler failed: {error!s:.400}") from error
