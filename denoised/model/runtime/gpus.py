"""Which GPUs this build of torch can use, and what to install for one that it cannot.

Nothing here makes a CUDA context, which would take hundreds of megabytes on cards that other processes use.
"""

import logging
import re
import warnings

import torch

from denoised.errors import UserError

log = logging.getLogger(__name__)

_OLDEST_DRIVER = 580  # For CUDA 13, the only one that torch is published for.
_USE_THE_CPU = "set DENOISED_DEVICE=cpu"


def usable(wanted: str) -> list[torch.device]:
    """The GPUs that `auto`, `cuda` or `cuda:N` stands for. There is at least one."""
    count = torch.cuda.device_count()
    if not count:
        raise UserError(f"DENOISED_DEVICE={wanted}, but {why_there_is_none()}, or {_USE_THE_CPU}")
    gpus = [torch.device("cuda", index) for index in range(count)]
    chosen = [gpu for gpu in gpus if wanted in ("auto", "cuda", str(gpu))]
    if not chosen:
        raise UserError(
            f"DENOISED_DEVICE={wanted}, but torch sees only {', '.join(map(str, gpus))}; choose one, or {_USE_THE_CPU}"
        )
    _start_cuda()
    faults = {gpu: fault for gpu in chosen if (fault := _why_it_has_no_kernels(gpu))}
    if len(faults) == len(chosen):
        raise UserError(faults[chosen[0]])
    for fault in faults.values():
        log.warning("skipping a GPU: %s", fault)
    return [gpu for gpu in chosen if gpu not in faults]


def why_there_is_none() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built for the CPU alone; install PyPI's, which is built for CUDA"
    return (
        "no GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        " (a container needs the NVIDIA Container Toolkit on its host, and to be given the GPU)"
    )


def _start_cuda() -> None:
    """The count of devices comes from NVML, which works with a driver that CUDA refuses."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own about old cards take a dozen lines.
            torch.cuda.init()
    except RuntimeError as error:
        raise UserError(f"{_why_cuda_did_not_start(str(error))}, or {_USE_THE_CPU}") from error


def _why_cuda_did_not_start(error: str) -> str:
    driver = f"NVIDIA driver {_OLDEST_DRIVER} or later"
    # The last is what a GeForce card gives when a container brings newer libraries than the host's driver.
    if not re.search("too old|driver version is insufficient|forward compatibility", error):
        return f"CUDA did not start ({error:.300}); check that `nvidia-smi` works and shows {driver}"
    return f"the driver is too old for this torch, which is built for CUDA {torch.version.cuda}; install {driver}"


def _why_it_has_no_kernels(gpu: torch.device) -> str | None:
    if not torch.version.cuda:  # ROCm names its architectures otherwise.
        return None
    capability = torch.cuda.get_device_capability(gpu)
    kernels = [
        (kind, (int(major), int(minor)))
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    ]
    # Machine code (sm) runs within its major version; the driver compiles PTX (compute) for any later card.
    if not kernels or any(
        built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in kernels
    ):
        return None
    remedy = "use a newer card" if capability < min(built for _, built in kernels) else "upgrade denoised and its torch"
    return (
        f"{gpu} ({torch.cuda.get_device_name(gpu)}) has compute capability {capability[0]}.{capability[1]}, for which"
        f" this torch, built for CUDA {torch.version.cuda}, has no kernels; {remedy}, or {_USE_THE_CPU}"
    )
