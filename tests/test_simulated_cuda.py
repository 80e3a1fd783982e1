"""The simulator itself: it catches a planted breach of each rule, and allows what CUDA allows."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.deployment import ROOT
from tests.simulated_cuda import BREACH, EXIT_BREACH, BreachError, Machine, simulate

GPU = torch.device("cuda", 0)


def captured(work):
    def capture(x):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            work(x)

    return capture


def in_a_thread(work):
    def hand_over(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, x).result()

    return hand_over


PLANTED = {
    "a sum across devices": (lambda x: x + torch.ones(3), "same device"),
    "a list across devices": (lambda x: torch.stack([x, torch.ones(3)]), "same device"),
    "two cards": (lambda x: x + x.to("cuda:1"), "cuda:0 and cuda:1"),
    "weights left on the host": (lambda x: torch.nn.Linear(3, 3)(x[None]), "same device"),
    "writing to a host scalar": (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
    "indexing the host from the device": (lambda x: torch.ones(3)[x.long()], "same device"),
    "mixing in another thread": (in_a_thread(lambda x: x * torch.ones(3)), "same device"),
    "numpy": (lambda x: x[1:].numpy(), "to numpy"),
    "a CPU generator, making": (lambda x: torch.randn(3, device=GPU, generator=torch.Generator()), "generator"),
    "a CPU generator, filling": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "an outer product": (lambda x: x.view(3, 1, 1) @ x.view(3, 1, 1), "Triton"),
    "bf16 before Ampere": (lambda x: (y := x.to("cuda:1").bfloat16()[None]) @ y.T, "emulated"),
    "a card without kernels": (lambda x: x.to("cuda:2") + 1, "no kernel image"),
    "a number in a capture": (captured(lambda x: float(x[0])), "capturing"),
    "a mask in a capture": (captured(lambda x: x[x > 0]), "capturing"),
    "a list in a capture": (captured(lambda x: x.tolist()), "capturing"),
    "a download in a capture": (captured(lambda x: x.cpu()), "capturing"),
    "an upload in a capture": (captured(lambda x: x.new_tensor([1.0])), "capturing"),
    "a copy from the host in a capture": (captured(lambda x: x.copy_(torch.ones(3))), "capturing"),
    "host indices in a capture": (captured(lambda x: x[[0, 2]]), "capturing"),
    "a stream left in a capture": (
        captured(lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream())),
        "unjoined",
    ),
    "synchronising in a capture": (captured(lambda x: torch.cuda.synchronize()), "capturing"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_breach_raises_and_fails_the_test_even_if_it_is_caught(name):
    plant, message = PLANTED[name]
    raised = None
    with pytest.raises(BreachError, match=message), simulate(Machine(cards=("8.0", "7.5", "6.1"))):
        try:
            plant(torch.ones(3, device=GPU))
        except (RuntimeError, TypeError) as error:
            raised = error
    assert message in str(raised)


@pytest.mark.processes
def test_a_breach_that_a_command_hides_is_its_exit_status():
    script = """
import contextlib, runpy, sys, torch, denoised.cli
def main():
    with contextlib.suppress(TypeError):
        torch.ones(1, device="cuda").numpy()
    sys.exit(0)
denoised.cli.main = main
runpy.run_module("tests.simulated_cuda")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == EXIT_BREACH and BREACH in result.stderr


def test_what_cuda_allows_is_allowed_and_torch_is_left_as_it_was():
    before = torch.cuda.device_count(), torch.version.cuda
    with simulate():
        layer = torch.nn.Linear(3, 1).to(GPU)
        x = torch.arange(3.0).cuda() * torch.tensor(2.0)
        x[1:] = torch.tensor([5.0, 7.0])
        layer(x[torch.tensor([2, 1, 0])]).sum().backward()
        assert (x.device, layer.weight.grad.device, x.cpu().device) == (GPU, GPU, torch.device("cpu"))
        assert x.is_cuda and not x.is_cpu and torch.zeros_like(x, device="cpu").is_cpu
        assert layer.weight.grad.cpu().numpy().tolist() == [[7, 5, 0]]
    assert (torch.cuda.device_count(), torch.version.cuda) == before


def test_a_graph_replays_operators_on_its_own_memory_and_runs_no_python():
    with simulate():
        x, scale, graph = torch.ones(2, device=GPU), torch.tensor(2.0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = (x * scale).add_(1).unsqueeze_(0)
        assert output.isnan().all()
        x.copy_(torch.tensor([3.0, 4.0]))
        x, scale = x + 100, scale.fill_(100)  # The graph sees neither a new tensor nor the host's memory.
        graph.replay()
        graph.replay()
        assert output.tolist() == [[7, 9]]


def test_memory_is_counted_while_any_view_lives():
    with simulate(Machine(memory=1000)):
        view = torch.zeros(200, device=GPU)[:1]
        assert torch.cuda.mem_get_info() == (200, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(51).to(GPU)
        del view
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 800)
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == 0


def test_autocast_takes_effect_with_norms_in_fp32():
    with simulate(), torch.autocast("cuda", torch.bfloat16):
        product = torch.ones(2, 2, device=GPU) @ torch.ones(2, 2, device=GPU)
        assert (product.dtype, F.group_norm(product, 1).dtype) == (torch.bfloat16, torch.float32)


def test_attentions_gradient_varies_from_run_to_run():
    with simulate():
        q = torch.randn(1, 1, 16, 8, device=GPU, requires_grad=True)
        first, second = (torch.autograd.grad(F.scaled_dot_product_attention(q, q, q).sum(), q)[0] for _ in range(2))
        assert torch.allclose(first, second, atol=1e-5) and not torch.equal(first, second)
