"""Compile ahead of time for this CPU, once, into cached libraries that load in milliseconds."""

import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from denoised.files import replacing
from denoised.model import checkpoints
from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.kernels import Kernels
from denoised.model.runtime import library_cache
from denoised.model.runtime.compiled_library import CompileError, Library

log = logging.getLogger(__name__)

_UNET_SOURCES = ("fusion", "int8", "kernels", "layers", "unet", "score_unet")

# From the libraries that are missing and a scratch folder, the arguments of each process that is to compile them.
Plan = Callable[[list[str], Path], list[list[str]]]


def is_installed() -> bool:
    return bool(shutil.which(_compiler_name()))


def can_compile_in_process(device: torch.device) -> bool:
    """`torch.compile` builds Python extensions, so it needs the headers too, and for a GPU it needs Triton."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return is_installed() and has_headers and (device.type == "cpu" or bool(importlib.util.find_spec("triton")))


def libraries(checkpoint: Checkpoint, dtype: torch.dtype, tiles: list[int], int8: bool = False) -> dict[int, Library]:
    """The whole U-Net with its weights, at its own size, for each number of rows."""
    form = "unet" + "-modulated" * bool(checkpoint.unet.norm_columns) + "-int8" * int8

    def plan(missing: list[str], scratch: Path) -> list[list[str]]:
        checkpoints.save(checkpoint, scratch)
        return [["unet", str(scratch), rows, form] for rows in missing]

    stem = f"{checkpoint.fingerprint}-{form}-{_build_id(dtype, _UNET_SOURCES)}"
    return dict(zip(tiles, _cached(stem, list(map(str, tiles)), dtype, plan), strict=True))


def kernels(dtype: torch.dtype) -> Kernels:
    """They hold no weights, so they serve every large network."""
    stem = f"kernels-{_build_id(dtype, ['kernels'])}"
    return Kernels(*_cached(stem, Kernels._fields, dtype, lambda missing, _: [["kernels", *missing]]))


def _cached(stem: str, names: Sequence[str], dtype: torch.dtype, plan: Plan) -> list[Library]:
    """The libraries of these names, compiling those that the cache lacks."""
    files, callers = {name: f"{stem}-{name}.so" for name in names}, torch.get_num_threads()
    try:
        with library_cache.using(files.values()) as cache:
            loaded = {name: Library(cache / file, callers) for name, file in files.items() if (cache / file).exists()}
        if missing := [name for name in names if name not in loaded]:
            with tempfile.TemporaryDirectory() as scratch:
                _compile_apart(plan, missing, dtype, Path(scratch))
                with library_cache.using(files.values()) as cache:
                    for name in missing:
                        with replacing(cache / files[name]) as draft:
                            shutil.copyfile(Path(scratch, f"{name}.so"), draft)
                        loaded[name] = Library(cache / files[name], callers)
        return [loaded[name] for name in names]
    except OSError as error:
        raise CompileError(str(error)) from error


def _compiler_name() -> str:
    return os.environ.get("CXX", "g++")


def _build_id(dtype: torch.dtype, traced_sources: Sequence[str]) -> str:
    processor = sorted(torch.cpu.get_capabilities().items())
    digest = hashlib.sha256(repr((dtype, torch.__version__, platform.libc_ver(), processor)).encode())
    for name in ("compiler_process", *(f"../networks/{source}" for source in traced_sources)):
        digest.update((Path(__file__).parent / f"{name}.py").read_bytes())
    return digest.hexdigest()[:12]


def _compile_apart(plan: Plan, names: list[str], dtype: torch.dtype, scratch: Path) -> None:
    """Compile in other processes, so that the compiler's gigabyte is not the worker's to keep."""
    if not is_installed():
        raise CompileError("there is no C++ compiler; install g++")
    log.warning("compiling for this CPU: a minute or two, this once (DENOISED_COMPILE=false skips it)")
    command = [sys.executable, "-P", "-m", f"{__name__}_process", str(dtype).removeprefix("torch."), str(scratch)]
    environment = os.environ | {"TMPDIR": str(scratch)}
    if sys.platform == "linux":
        environment["CXX"] = str(_wrap_compiler(scratch))
    with ExitStack() as cleanup:
        compilers = []
        for number, arguments in enumerate(plan(names, scratch)):
            report = scratch / f"{number}.log"
            process = subprocess.Popen(
                [*command, *arguments],
                env=environment | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/{number}"},
                stdout=cleanup.enter_context(report.open("wb")),
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            cleanup.callback(_end_group, process)
            compilers.append((process, report))
        for process, report in compilers:
            if process.wait():
                raise CompileError(f"the compiler failed: {report.read_text(errors='replace')[-400:]!r}")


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


def _end_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
