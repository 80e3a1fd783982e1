"""The U-Net as it is trained: in mixed precision, compiled where that works, and with repeatable gradients."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from denoised.model.networks.fusion import fold_norms
from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture
from denoised.model.runtime import gpu_compiler
from denoised.model.runtime.compiled_library import CompileError
from denoised.model.runtime.runner import relative_distance
from denoised.model.runtime.tiles import Program

log = logging.getLogger(__name__)

GRADIENT_TOLERANCE = 0.2  # Relative L2 distance from plain fp32, for any one layer. bf16 comes within about 0.05.


class Conditioned(nn.Module):
    """All of the U-Net in one call, which is what DDP must wrap."""

    def __init__(self, unet: UNet, bf16: bool, compiled: bool) -> None:
        super().__init__()
        self.unet, self.bf16 = unet, bf16
        self._forward: Program = unet.forward
        if compiled:
            fold_norms(unet, unet)
            on_gpu = unet.device.type == "cuda"
            self._forward = (
                gpu_compiler.compiled(unet.forward) if on_gpu else torch.compile(unet.forward, dynamic=False)
            )

    def forward(self, x: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        return self.denoise(x, self.unet.condition(timesteps, labels))

    def denoise(self, x: Tensor, condition: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            return self._forward(x.contiguous(memory_format=torch.channels_last), condition)


def compiles_correctly(architecture: Architecture, batch: int, device: torch.device, bf16: bool) -> bool:
    """Whether every convolution gets about its gradient in plain fp32. The weights are random, so that all get one."""
    log.info("compiling for this GPU: some minutes the first time (DENOISED_COMPILE=false skips it)")
    torch.manual_seed(0)
    unet = UNet(architecture).eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = torch.randn(batch, *architecture.image_shape, device=device)
    expected = _gradients(Conditioned(copy.deepcopy(unet), bf16=False, compiled=False), x[:1])
    try:
        with gpu_compiler.explain_compile_errors():  # The backward pass is compiled when it first runs.
            gradients = _gradients(Conditioned(unet, bf16, compiled=True), x)
    except CompileError as error:
        log.warning("training uncompiled: %s", error)
        return False
    is_close = all(relative_distance(*pair) <= GRADIENT_TOLERANCE for pair in zip(gradients, expected, strict=True))
    if not is_close:
        log.warning("training uncompiled: the compiled U-Net's gradients are wrong")
    return is_close


def _gradients(network: Conditioned, x: Tensor) -> tuple[Tensor, ...]:
    """Of a loss on the first picture alone."""
    kernels = [module.weight for module in network.modules() if isinstance(module, nn.Conv2d)]
    with repeatable(x.device):
        output = network(x, x.new_ones(len(x)), x.new_zeros(len(x), dtype=torch.long))
        return torch.autograd.grad(output[0].float().square().sum(), kernels)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Otherwise CUDA's attention sums its gradients in any order. `warn_only` would leave it so."""
    if device.type != "cuda":
        yield
        return
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    # This mode would also fill each new tensor with NaN, at the cost of a pass over its memory.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
