"""Try the compiled U-Net's gradients on this GPU before training with them."""

import copy
import logging

import torch
from torch import Tensor, nn

from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture
from denoised.model.runtime import jit
from denoised.model.runtime.compiled_library import CompileError
from denoised.model.runtime.runner import relative_distance
from denoised.training.network import Conditioned, repeatable

log = logging.getLogger(__name__)

GRADIENT_TOLERANCE = 0.2  # Relative L2 distance from plain fp32, for any one layer.


def compiles_correctly(architecture: Architecture, batch: int, device: torch.device, bf16: bool) -> bool:
    """Whether every convolution gets about its gradient in plain fp32. The weights are random, so that all get one."""
    log.info("compiling for this GPU: some minutes the first time (DENOISED_COMPILE=false skips it)")
    torch.manual_seed(0)
    unet = UNet(architecture).train(not architecture.dropout).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = torch.randn(batch, *architecture.image_shape, device=device)
    expected = _gradients(Conditioned(copy.deepcopy(unet), bf16=False, compiled=False), x[:1])
    try:
        with jit.explain_compile_errors():  # The backward pass is compiled when it first runs.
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
