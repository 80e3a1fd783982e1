"""Layers that leave their weight in its file and read it at each use.

A large network can then be checked in fp32, and converted for serving, without ever being whole in memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Deferred(nn.Module):
    layer_class: type[nn.Module]
    read_weight: Callable[[], Tensor]
    placeholder: Tensor  # It follows the network's device and type.

    @property
    def weight(self) -> Tensor:
        return self.read_weight().to(self.placeholder)


def defer(layer: nn.Module, read_weight: Callable[[], Tensor]) -> None:
    """As with torch's own parametrizations, the layer's class becomes a subclass of the one that it had."""
    del layer.weight
    layer_class = type(layer)
    layer.__class__ = type(f"Deferred{layer_class.__name__}", (Deferred, layer_class), {"layer_class": layer_class})
    assert isinstance(layer, Deferred)
    layer.read_weight = read_weight
    layer.register_buffer("placeholder", torch.zeros(1), persistent=False)


def read_deferred(network: nn.Module) -> None:
    """Read each deferred weight for good."""
    for layer in network.modules():
        if isinstance(layer, Deferred):
            weight = nn.Parameter(layer.weight, requires_grad=False)
            del layer.read_weight, layer.placeholder
            layer.__class__ = layer.layer_class  # type: ignore[assignment]
            layer.register_parameter("weight", weight)
