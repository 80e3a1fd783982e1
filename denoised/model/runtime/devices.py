"""What a device is good at, derived from its properties and never from a timing."""

import ctypes
import math
import sys
from functools import cache

import torch

from denoised.model.runtime import gpus

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_FLOP_TO_FILL_A_CPU = 4e9  # Below this, a call's overhead outweighs its arithmetic.
_PIXELS_TO_FILL_A_MULTIPROCESSOR = 256


def visible(wanted: str) -> list[torch.device]:
    """The devices that `auto`, `cpu`, `cuda` or `cuda:N` stands for."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.device_count()):
        return [torch.device("cpu")]
    return gpus.usable(wanted)


def native_precision(device: torch.device) -> str:
    """The narrowest format that the hardware multiplies natively."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    abilities = torch.cpu.get_capabilities()
    return "bf16" if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"


def float_precision(precision: str, device: torch.device) -> str:
    """What a setting means for floating point. Only some layers can be in int8."""
    return precision if precision in DTYPES else native_precision(device)


def filling_rows(device: torch.device, flop: float, pixels: int) -> int:
    """The smallest power of two of rows that keeps the device busy."""
    if device.type == "cuda":
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        rows = min(multiprocessors * _PIXELS_TO_FILL_A_MULTIPROCESSOR / pixels, 64)
    else:
        rows = min(_FLOP_TO_FILL_A_CPU / flop, 8)
    return 2 ** max(0, math.floor(math.log2(rows)))


def prepare(device: torch.device) -> None:
    """Process-wide settings for repeatable, fast evaluations."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
    _keep_freed_blocks()


@cache  # A later call would undo `keep_large_blocks`.
def _keep_freed_blocks() -> None:
    """Left alone, glibc returns activations to the kernel after each layer and faults them in again."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def keep_large_blocks(device: torch.device) -> None:
    """A decoder's activations are over glibc's highest threshold, and faulting them in again doubles its time."""
    if device.type == "cpu" and sys.platform == "linux":
        trim_threshold, most_mappings, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(most_mappings, 0)


def release_freed_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
