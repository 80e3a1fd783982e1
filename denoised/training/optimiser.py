"""Muon (Jordan et al. 2024) for the hidden convolutions, Adam for the rest."""

import torch
from torch import Tensor, nn

from denoised.model.networks.unet import UNet
from denoised.model.runtime.devices import native_precision
from denoised.training.muon import Muon

MUON_RATE_FACTOR = 2


class Optimiser:
    def __init__(self, unet: UNet) -> None:
        self._weights = list(unet.named_parameters())
        convolutions = [module for module in unet.modules() if isinstance(module, nn.Conv2d)]
        kernels = [conv.weight for conv in convolutions if conv not in (unet.conv_in, unet.conv_out)]
        self._matrices = {kernel: _as_matrix(kernel.detach()) for kernel in kernels}
        has_bf16 = native_precision(unet.conv_in.weight.device) == "bf16"
        self._muon = Muon(self._matrices.values(), torch.bfloat16 if has_bf16 else torch.float32)
        others = [weight for weight in unet.parameters() if weight not in self._matrices]
        self._adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)

    def step(self, learning_rate: float) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        for kernel, matrix in self._matrices.items():
            assert kernel.grad is not None
            matrix.grad = _as_matrix(kernel.grad)
        self._adam.step()
        self._muon.step(learning_rate * MUON_RATE_FACTOR)

    def state(self) -> dict[str, Tensor]:
        """Named `part/weight`."""
        return {
            f"{part}/{name}": tensor
            for name, weight in self._weights
            for part, tensor in self._state_of(weight).items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, weight in self._weights:
            for part in ("step", "exp_avg", "exp_avg_sq", "momentum_buffer"):
                if (saved := tensors.get(f"{part}/{name}")) is not None:
                    # Fused Adam reads its moments in the weight's own memory layout.
                    like = weight if saved.shape == weight.shape else saved
                    self._state_of(weight)[part] = torch.empty_like(like, device=weight.device).copy_(saved)

    def _state_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        return self._muon.state[self._matrices[weight]] if weight in self._matrices else self._adam.state[weight]


def _as_matrix(kernel: Tensor) -> Tensor:
    """A view of a channels-last kernel, with a row for each output channel."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
