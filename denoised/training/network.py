"""The U-Net as it is trained: in mixed precision, compiled where that works, and with repeatable gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from denoised.model.networks.fusion import fold_norms
from denoised.model.networks.unet import UNet
from denoised.model.runtime import jit


class Conditioned(nn.Module):
    """All of the U-Net in one call, which is what DDP must wrap."""

    def __init__(self, unet: UNet, bf16: bool, compiled: bool) -> None:
        super().__init__()
        self.unet, self.bf16 = unet, bf16
        if compiled:
            fold_norms(unet, unet)
        self._forward = jit.compiled(unet.forward, unet.device) if compiled else unet.forward

    def forward(self, x: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        return self.denoise(x, self.unet.condition(timesteps, labels))

    def denoise(self, x: Tensor, condition: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            return self._forward(x.contiguous(memory_format=torch.channels_last), condition)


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
