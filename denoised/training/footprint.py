"""The memory that training takes, measured on the network itself, and the batches that it leaves room for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture
from denoised.training.network import Conditioned

# For what is not counted: the backward pass's own tensors, the libraries' workspaces, and fragmentation.
# A CPU run has been seen to take 1.47 times the count.
HEADROOM = 1.75
_COPIES_OF_A_WEIGHT = 4  # Itself, its gradient, its average and its momentum.
_LEAST_SHARE_COMPILED = 1 / 3  # The compiler computes some activations again rather than keep them; 0.4 was seen.


@dataclass(frozen=True)
class Footprint:
    """The bytes that are certainly held at the end of a forward pass."""

    weights: int
    picture: int
    compiled: bool

    def least(self, pictures: int) -> float:
        """A step of so many pictures cannot run in less."""
        return self.weights + pictures * self.picture * (_LEAST_SHARE_COMPILED if self.compiled else 1)

    def pictures_within(self, memory: int) -> int:
        """How many fit with headroom; one, if none does."""
        return max(int((memory / HEADROOM - self.weights) // self.picture), 1)


def measure(architecture: Architecture, device: torch.device, bf16: bool, compiled: bool) -> Footprint:
    """On the device itself, since what autocast keeps in fp32 differs between a CPU and a GPU."""
    network = Conditioned(UNet(architecture).to(device), bf16, compiled=False)
    channels, height, width = architecture.image_shape
    side = max(2 ** (len(architecture.block_out_channels) - 1), 8)
    # The difference between two small pictures leaves out what does not grow with them, such as the weights.
    small, large = (_kept_bytes(network, torch.zeros(1, channels, side, n * side, device=device)) for n in (2, 3))
    return Footprint(
        weights=_COPIES_OF_A_WEIGHT * sum(weight.nbytes for weight in network.parameters()),
        picture=(large - small) * height * width // side**2,
        compiled=compiled,
    )


def _kept_bytes(network: Conditioned, x: Tensor) -> int:
    """What a forward pass keeps for the backward pass, counting each storage once."""
    kept = {}

    def keep(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage  # Held, so that no other storage takes its address.

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        network(x, x.new_zeros(1), x.new_zeros(1, dtype=torch.long))
    return sum(storage.nbytes() for storage in kept.values())
