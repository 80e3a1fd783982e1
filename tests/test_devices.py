"""Drivers, cards and memory: what is refused, and what the refusal says."""

import pytest
import torch

from denoised.errors import UserError
from denoised.model.memory_errors import explain_out_of_memory, is_out_of_memory
from denoised.model.runtime import devices
from denoised.model.runtime.memory import free_memory
from tests import simulated_cuda
from tests.deployment import eventually
from tests.simulated_cuda import BREACH, CONTEXT, Machine, simulate

CPU = torch.device("cpu")
MISMATCH = "Error 803: system has unsupported display driver / cuda driver combination"


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        (Machine(driver="12.4"), ["driver 580", "DENOISED_DEVICE=cpu"]),
        (Machine(cards=("6.1",)), ["capability 6.1", "a newer card", "DENOISED_DEVICE=cpu"]),
        (Machine(memory=100_000), ["too little free memory"]),
    ],
    ids=["old driver", "old card", "full card"],
)
@pytest.mark.processes
def test_a_worker_that_cannot_use_its_gpu_says_why_in_one_line(machine, advice, tiny):
    result = simulated_cuda.run("worker", f"--model={tiny}", machine=machine)
    [line] = [line for line in result.stderr.splitlines() if not line.startswith(CONTEXT)]
    assert result.returncode == 2 and [part for part in advice if part not in line] == []


@pytest.mark.parametrize(
    ("machine", "wanted", "advice"),
    [
        (Machine(cuda=None), "cuda", "built for the CPU alone; install PyPI's"),
        (Machine(cards=()), "cuda", "NVIDIA Container Toolkit"),
        (Machine(), "cuda:1", "sees only cuda:0"),
        (Machine(driver_error=MISMATCH), "auto", "Error 803.*nvidia-smi"),
        (Machine(cards=("14.0",)), "auto", "upgrade denoised"),
        (Machine(cards=("7.0",)), "auto", "a newer card"),
        (Machine(cards=("8.0", "6.1")), "cuda:1", "capability 6.1"),
    ],
)
def test_each_fault_has_its_own_remedy(machine, wanted, advice):
    with simulate(machine), pytest.raises(UserError, match=advice):
        devices.visible(wanted)


@pytest.mark.parametrize(
    ("machine", "wanted", "found"),
    [
        (Machine(cuda=None), "auto", ["cpu"]),
        (Machine(cards=()), "auto", ["cpu"]),
        (Machine(driver="12.4"), "cpu", ["cpu"]),
        (Machine(cards=("8.9", "10.3")), "cuda", ["cuda:0", "cuda:1"]),
        (Machine(cards=("12.0",), kernels=("sm_90", "compute_90")), "auto", ["cuda:0"]),
    ],
)
def test_what_works_is_accepted_without_making_a_context(machine, wanted, found):
    with simulate(machine) as simulator:
        assert list(map(str, devices.visible(wanted))) == found
    assert not any(card.has_context for card in simulator.cards)


def test_an_old_card_is_skipped_and_each_other_gets_a_worker(deployment, tiny):
    workers = simulated_cuda.spawn(
        deployment, "worker", f"--model={tiny}", machine=Machine(cards=("6.1", "8.0", "8.0"))
    )
    client = deployment.start_api().client
    eventually(lambda: client.workers() == 2, 120)
    assert len(client.draw(steps=2, n=3)) == 3
    workers.terminate()
    assert workers.wait(30) == 0
    log = workers.log.read_text()
    assert "skipping a GPU: cuda:0" in log and BREACH not in log
    assert [log.count(f"{CONTEXT} cuda:{index}") for index in range(3)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`"), True),
        (RuntimeError("std::bad_alloc"), True),
        (MemoryError(), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"), False),
        (ValueError("no class is named 'std::bad_alloc'"), False),
    ],
)
def test_lack_of_memory_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) == expected


def test_a_real_failed_allocation_on_the_cpu_is_explained():
    with pytest.raises(UserError, match="no room"), explain_out_of_memory("no room"):
        torch.empty(2**60, dtype=torch.uint8)


CONTAINERS = {
    "version 2, with the limit on a parent": {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "700\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    },
    "version 1, mounted at its own group": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/box\n4:memory:/docker/box\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 150\n",
    },
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limit_bounds_the_free_memory(name, tmp_path):
    assert free_memory(CPU, tmp_path) > 10**8
    for path, text in CONTAINERS[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert free_memory(CPU, tmp_path) == 500
