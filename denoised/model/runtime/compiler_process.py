"""The program that compiles: given a type, an output folder, `unet` or `kernels`, and that one's arguments."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn

from denoised.model import checkpoints
from denoised.model.networks import kernels
from denoised.model.networks.fusion import fused
from denoised.model.networks.int8 import quantised

_OPTIONS = {"cpp.dynamic_threads": True, "compile_threads": 1}  # The same code must serve any number of threads.
_KERNEL_OPTIONS = {
    "cpp.threads": 64,  # Only to plan for: a strip has few rows, so its columns are shared too.
    "cpp.max_horizontal_fusion_size": 64,  # All of a tile's sums in one loop.
    "cpp.enable_floating_point_contract_flag": "fast",
}


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *arguments: Tensor) -> Tensor:
        return self._function(*arguments)


def compile_unet(dtype: torch.dtype, output: Path, folder: str, rows: str, form: str) -> None:
    """`form` has the words `modulated` and `int8`, where they apply."""
    unet = checkpoints.load(folder).unet
    if "modulated" in form:
        unet.modulate_norms()
    zeros = torch.zeros(int(rows))
    example = (torch.zeros(int(rows), *unet.config.image_shape), unet.condition(zeros, zeros.long()))
    if "int8" in form:  # torch cannot trace this operator by itself.
        torch.library.register_fake("onednn::qconv_prepack", lambda weight, *_: torch.empty_like(weight))
    network = quantised(unet, dtype) if "int8" in form else fused(unet, dtype, for_compiler=True)
    program = torch.export.export(network, example)
    _compile(program, example, {"freezing": True}, output / f"{rows}.so")  # Freezing packs the weights for oneDNN.


def compile_kernels(dtype: torch.dtype, output: Path, *names: str) -> None:
    for name in names:
        example = kernels.examples(dtype)[name]
        any_size = tuple([torch.export.Dim.AUTO] * argument.dim() for argument in example)
        program = torch.export.export(_Function(getattr(kernels.Kernels(), name)), example, dynamic_shapes=(any_size,))
        _compile(program, example, _KERNEL_OPTIONS, output / f"{name}.so")


def _compile(
    program: torch.export.ExportedProgram, example: tuple[Tensor, ...], options: dict[str, Any], path: Path
) -> None:
    shutil.move(str(torch._inductor.aot_compile(program.module(), example, options=_OPTIONS | options)), path)


if __name__ == "__main__":
    dtype_name, output_folder, subject, *details = sys.argv[1:]
    compilers: dict[str, Callable[..., None]] = {"unet": compile_unet, "kernels": compile_kernels}
    with torch.no_grad():
        compilers[subject](getattr(torch, dtype_name), Path(output_folder), *details)
