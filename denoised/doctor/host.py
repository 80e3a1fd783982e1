"""The checks that need no model."""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import version

import torch

from denoised.doctor.finding import Finding
from denoised.errors import UserError
from denoised.model.runtime import compiler, devices, gpus
from denoised.queue.server_check import check_redis
from denoised.settings import Settings

NVIDIA_SMI_SECONDS = 20


def versions() -> Finding:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("denoised", "torch", "redis", "rq"))
    return Finding("Versions", f"{libraries}, Python {platform.python_version()}, {platform.platform()}")


def driver(settings: Settings) -> Finding:
    """With `auto`, a GPU that torch cannot see would quietly leave the work to the CPU."""
    build = f"torch is built for CUDA {torch.version.cuda}" if torch.version.cuda else "torch is built without CUDA"
    if not shutil.which("nvidia-smi"):
        return Finding("Driver", f"no nvidia-smi; {build}")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS)
        line, works = answer.stdout.partition("\n")[0], answer.returncode == 0
    except subprocess.TimeoutExpired:
        line, works = "no answer", False
    wants_gpu = settings.device != "cpu"
    if not works:
        remedy = "reinstall the driver and reboot, or set DENOISED_DEVICE=cpu"
        return Finding("Driver", f"nvidia-smi fails ({line}); {remedy}", is_fault=wants_gpu)
    if wants_gpu and not torch.cuda.device_count():
        return Finding("Driver", f"NVIDIA {line}, but {gpus.why_there_is_none()}, or set DENOISED_DEVICE=cpu", True)
    return Finding("Driver", f"NVIDIA {line}; {build}")


def describe(device: torch.device) -> Finding:
    precision = devices.native_precision(device)
    if device.type == "cpu":
        instructions = torch.backends.cpu.get_cpu_capability()
        return Finding("Device", f"cpu: {torch.get_num_threads()} threads, {instructions}, {precision}")
    card = torch.cuda.get_device_properties(device)
    capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
    return Finding(
        "Device", f"{device}: {card.name}, capability {capability}, {card.total_memory / 1e9:.0f} GB, {precision}"
    )


def redis(settings: Settings) -> Finding:
    try:
        return Finding("Redis", check_redis(settings))
    except UserError as error:
        return Finding("Redis", str(error), is_fault=True)


def cpp_compiler(settings: Settings, found: Sequence[torch.device]) -> Finding:
    if not settings.compile or all(device.type == "cuda" for device in found):
        return Finding("Compiler", "not needed")
    if compiler.is_installed():
        return Finding("Compiler", "found")
    remedy = "install g++, or set DENOISED_COMPILE=false to serve more slowly without it"
    return Finding("Compiler", f"there is no C++ compiler; {remedy}", is_fault=True)
