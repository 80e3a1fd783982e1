"""Compile the U-Net ahead of time for this CPU, once, into a cached library that loads in milliseconds."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from denoised.files import replacing
from denoised.model import checkpoints
from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.fusion import Tuned
from denoised.model.runtime import library_cache

log = logging.getLogger(__name__)

_TRACED_SOURCES = ("compiler.py", *(f"../networks/{name}.py" for name in ("fusion", "layers", "unet", "score_unet")))


class CompileError(Exception):
    pass


class Library:
    """A compiled U-Net for one number of rows.

    It is called through AOTInductor's C interface, because torch's own loader holds the GIL for the whole
    evaluation, which would stall leases and Redis writes. That takes private functions of torch, which is why
    pyproject.toml allows no later torch than has been tested.
    """

    def __init__(self, path: Path, callers: int) -> None:
        self._library, self._model = ctypes.CDLL(str(path)), ctypes.c_void_p()
        create = self._library.AOTInductorModelContainerCreateWithDevice
        if create(ctypes.byref(self._model), ctypes.c_size_t(callers), b"cpu", None):
            raise CompileError(f"{path} did not load")

    def __call__(self, x: Tensor, condition: Tensor) -> Tensor:
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors([x.contiguous(), condition.contiguous()])
        inputs = (ctypes.c_void_p * 2)(*(_capsule_pointer(capsule, None) for capsule in capsules))
        output = ctypes.c_void_p()
        run = self._library.AOTInductorModelContainerRun
        if run(self._model, inputs, ctypes.c_size_t(2), ctypes.byref(output), ctypes.c_size_t(1), None, None):
            raise MemoryError("the compiled U-Net failed")  # With fixed shapes, only an allocation can.
        return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(_new_capsule(output, None, None))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def is_installed() -> bool:
    return bool(shutil.which(_compiler_name()))


def can_compile(checkpoint: Checkpoint) -> bool:
    """The compiler's process gets the U-Net as a saved folder, and a text model cannot be saved."""
    return checkpoint.text_encoder is None


def _compiler_name() -> str:
    return os.environ.get("CXX", "g++")


def libraries(checkpoint: Checkpoint, dtype: torch.dtype, tiles: list[int]) -> dict[int, Library]:
    """A library for each number of rows, compiling those that the cache lacks."""
    stem = f"{checkpoint.fingerprint}-{_build_id(dtype)}"
    names = {rows: f"{stem}-{rows}.so" for rows in tiles}
    callers = torch.get_num_threads()
    try:
        with library_cache.using(names.values()) as cache:
            loaded = {rows: Library(cache / name, callers) for rows, name in names.items() if (cache / name).exists()}
        if missing := [rows for rows in names if rows not in loaded]:
            with tempfile.TemporaryDirectory() as scratch:
                compiled = _compile_apart(checkpoint, dtype, missing, Path(scratch))
                with library_cache.using(names.values()) as cache:
                    for rows in missing:
                        with replacing(cache / names[rows]) as draft:
                            shutil.copyfile(compiled[rows], draft)
                        loaded[rows] = Library(cache / names[rows], callers)
        return {rows: loaded[rows] for rows in tiles}
    except OSError as error:
        raise CompileError(str(error)) from error


def _build_id(dtype: torch.dtype) -> str:
    processor = sorted(torch.cpu.get_capabilities().items())
    digest = hashlib.sha256(repr((dtype, torch.__version__, platform.libc_ver(), processor)).encode())
    for name in _TRACED_SOURCES:
        digest.update((Path(__file__).parent / name).read_bytes())
    return digest.hexdigest()[:12]


def _compile_apart(checkpoint: Checkpoint, dtype: torch.dtype, tiles: list[int], scratch: Path) -> dict[int, Path]:
    """Compile in other processes, so that the compiler's gigabyte is not the worker's to keep."""
    if not is_installed():
        raise CompileError("there is no C++ compiler; install g++")
    log.warning("compiling the U-Net for this CPU: a minute or two, this once (DENOISED_COMPILE=false skips it)")
    checkpoints.save(checkpoint, scratch)
    paths = {rows: scratch / f"{rows}.so" for rows in tiles}
    environment = os.environ | {"TMPDIR": str(scratch)}
    if sys.platform == "linux":
        environment["CXX"] = str(_wrap_compiler(scratch))
    with ExitStack() as cleanup:
        compilers = []
        for rows, path in paths.items():
            arguments = [str(scratch), str(dtype).removeprefix("torch."), str(rows), str(path)]
            report = scratch / f"{rows}.log"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                env=environment | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/{rows}"},
                stdout=cleanup.enter_context(report.open("wb")),
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            cleanup.callback(_end_group, process)
            compilers.append((process, report))
        for process, report in compilers:
            if process.wait():
                raise CompileError(f"the compiler failed: {report.read_text(errors='replace')[-400:]!r}")
    return paths


def _wrap_compiler(folder: Path) -> Path:
    """Write a script that runs the compiler, marking every object as needing no executable stack.

    torch assembles the weights without that mark, so the linker would ask for an executable stack, and glibc 2.41
    refuses to load such a library. torch has no setting for further flags, but it does heed CXX.
    """
    name = _compiler_name()
    script = folder / Path(name).name  # torch tells g++ from clang++ by the name.
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(name)} -Wa,--noexecstack "$@"\n')
    script.chmod(0o700)
    return script


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@torch.no_grad()
def _compile(folder: str, dtype: str, rows: str, path: str) -> None:
    import torch._inductor

    unet = checkpoints.load(folder).unet
    zeros = torch.zeros(int(rows))
    example = (torch.zeros(int(rows), *unet.config.image_shape), unet.condition(zeros, zeros.long()))
    program = torch.export.export(Tuned(unet, getattr(torch, dtype), for_compiler=True), example)
    # Freezing packs the weights for oneDNN. The same code must serve any number of threads.
    options = {"freezing": True, "cpp.dynamic_threads": True, "compile_threads": 1}
    library = torch._inductor.aot_compile(program.module(), example, options=options)
    shutil.move(str(library), path)


if __name__ == "__main__":
    _compile(*sys.argv[1:])
