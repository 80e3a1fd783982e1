"""The checks that need no model."""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import version

import torch

from denoised.doctor.finding import Finding
from denoised.errors import UserError
from denoised.jobs.server_check import check_redis
from denoised.model import compiler, devices
from denoised.settings import Settings


def versions() -> Finding:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("denoised", "torch", "redis", "rq"))
    return Finding("Versions", f"{libraries}, Python {platform.python_version()}, {platform.platform()}")


def driver() -> Finding:
    """Only a description: a driver that is too old shows as a fault of the device."""
    build = f"torch is built for CUDA {torch.version.cuda}" if torch.version.cuda else "torch is built without CUDA"
    if not shutil.which("nvidia-smi"):
        return Finding("Driver", f"no nvidia-smi; {build}")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer, _, _ = subprocess.run(query, capture_output=True, text=True, check=False).stdout.partition("\n")
    return Finding("Driver", f"NVIDIA {answer}; {build}")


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
