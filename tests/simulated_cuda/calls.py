"""torch's Python calls, where devices are named and reported. Below them everything is on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.simulated_cuda.simulator import Card, Simulator, card_of

CPU = torch.device("cpu")

_REPORTS = {
    Tensor.device.__get__: lambda card: card.device,
    Tensor.is_cuda.__get__: lambda card: True,
    Tensor.is_cpu.__get__: lambda card: False,
    Tensor.get_device: lambda card: card.device.index,
}
_NOT_ABOUT_VALUES = {torch.device, torch._C._nn._parse_to, Tensor.untyped_storage}
_FROM_HOST_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_FP32_UNDER_AUTOCAST = {F.group_norm, F.layer_norm, F.interpolate, Tensor.softmax}  # On CUDA, but not on a CPU.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class Calls(TorchFunctionMode):
    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        self.simulator = simulator

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _NOT_ABOUT_VALUES:
            return function(*args, **kwargs)
        card = next(filter(None, map(card_of, tensors_in((args, kwargs)))), None)
        if card and function in _REPORTS:
            return _REPORTS[function](card)
        if card and function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            self.simulator.breach(TypeError(f"can't convert {card.device} device type tensor to numpy."))
        if function in (Tensor.tolist, Tensor.numpy):
            return function(self._to(args[0], CPU), **kwargs)
        if function is Tensor.pin_memory:
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        if function is Tensor.cpu:
            return self._to(args[0], CPU, **kwargs)
        if function is Tensor.cuda:
            return self._to(args[0], self.simulator.card(*args[1:2]).device)
        if function is Tensor.to:
            return self._to(*args, **kwargs)
        if function is Tensor.type_as:
            return self._to(*args)
        if card and function in _FP32_UNDER_AUTOCAST and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])

        if kwargs.get("device") is not None:
            card = self._card_named(kwargs["device"])
            kwargs["device"] = CPU if card else kwargs["device"]
        if card and function in _FROM_HOST_DATA:
            return self._to(function(*args, **kwargs), card.device)
        with self._placing(card):
            return function(*args, **kwargs)

    def _card_named(self, device: torch.device | str | int) -> Card | None:
        is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
        return self.simulator.card(device) if is_cuda else None

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(other := args[0], Tensor):
            args = ((card_of(other) or other).device, other.dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        source = card_of(tensor)
        target = source if device is None else self._card_named(device)
        with self._placing(target, target is not source, non_blocking):
            return tensor.to(
                CPU if target else device,
                dtype,
                copy=copy or target is not source,
                memory_format=layout or torch.preserve_format,
            )

    @contextmanager
    def _placing(self, card: Card | None, transferring: bool = False, non_blocking: bool = False) -> Iterator[None]:
        thread = self.simulator.thread
        before = thread.place, thread.transferring, thread.non_blocking
        thread.place, thread.transferring, thread.non_blocking = card, transferring, non_blocking
        try:
            yield
        finally:
            thread.place, thread.transferring, thread.non_blocking = before
