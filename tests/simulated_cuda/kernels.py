"""torch's operators, forward and backward: CUDA's rules are checked, and results are put on their card."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_cuda.calls import tensors_in
from tests.simulated_cuda.simulator import Card, Simulator, card_of, is_pinned

aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
_JOINING, _JOINED_IN_A_LAUNCH = {aten.cat, aten.stack}, 64
_LAUNCHING_NOTHING = {aten.empty, aten.new_empty, aten._unsafe_view}
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


class Kernels(TorchDispatchMode):
    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        self.simulator = simulator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports the compiler, which takes seconds.

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator: OpOverload, args: tuple, kwargs: dict) -> Any:
        thread, inputs = self.simulator.thread, list(tensors_in((args, kwargs)))
        card = next(filter(None, map(card_of, inputs)), None)
        if not inputs or "device" in kwargs:  # The operator was told "cpu", whatever the caller asked for.
            card = thread.place
        if operator.is_view or not (card or thread.transferring):
            return operator(*args, **kwargs)

        if thread.transferring or (operator is aten.copy_.default and card_of(args[0]) is not card_of(args[1])):
            self.simulator.refuse_in_capture("a transfer")
            is_pageable_upload = not card_of(inputs[-1]) and not is_pinned(inputs[-1])
            if is_pageable_upload or not thread.non_blocking:
                thread.waits.append("a transfer")
        else:
            self._check_devices(operator, args, kwargs, card)
            self._check_kernel(operator, args, kwargs, card)
        self._count(operator, args)
        result = operator(*args, **kwargs)
        if operator.overloadpacket is _ATTENTION_BACKWARD and not torch.are_deterministic_algorithms_enabled():
            _disturb(result[0])

        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        made = [tensor for tensor in tensors_in(result) if tensor.untyped_storage()._cdata not in known]
        for tensor in made:
            if card and not card_of(tensor):
                card.hold(tensor)
        if thread.graph:
            thread.graph.record(operator, args, kwargs, result, made)
        return result

    def _count(self, operator: OpOverload, args: tuple) -> None:
        thread = self.simulator.thread
        if operator.overloadpacket in _JOINING:
            thread.launches += [str(operator)] * math.ceil(len(args[0]) / _JOINED_IN_A_LAUNCH)
        elif operator.overloadpacket not in _LAUNCHING_NOTHING:
            thread.launches.append(str(operator))
        if _waits_for_values(operator, args):
            thread.waits.append(str(operator))

    def _check_devices(self, operator: OpOverload, args: tuple, kwargs: dict, card: Card) -> None:
        if operator.overloadpacket in _INDEXING:  # Indices may come from the host, and are then uploaded.
            if not all(map(card_of, tensors_in(args[1]))):
                self.simulator.refuse_in_capture("a transfer of indices")
                self.simulator.thread.waits.append("a transfer of indices")
            args = (args[0], *args[2:])
        elif "device" in kwargs:  # Such as zeros_like, which reads only a shape.
            return
        for tensor in tensors_in((args, kwargs)):
            is_written = (operator._schema.is_mutable and tensor is args[0]) or tensor is kwargs.get("out")
            is_scalar = tensor.dim() == 0 and not card_of(tensor) and not is_written
            if card_of(tensor) is not card and not is_scalar:
                found = f"{card.device} and {(card_of(tensor) or tensor).device}"
                self.simulator.breach(
                    RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {operator}")
                )

    def _check_kernel(self, operator: OpOverload, args: tuple, kwargs: dict, card: Card) -> None:
        breach = self.simulator.breach
        if not card.has_kernels:
            breach(torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"))
        if kwargs.get("generator") is not None:
            breach(RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'"))
        if operator is aten.bmm.default and args[0].shape[2] == 1:  # See torch/_native/ops/bmm_outer_product.
            breach(RuntimeError("Failed to find C compiler: Triton takes a batched product of inner size 1"))
        if operator.overloadpacket in _PRODUCTS and args[0].dtype == torch.bfloat16 and card.major < 8:
            breach(RuntimeError(f"{operator} in bf16 is emulated before compute capability 8.0"))
        if self.simulator.capturing and _waits_for_values(operator, args):
            self.simulator.refuse_in_capture(f"{operator} waits for the device")


def _waits_for_values(operator: OpOverload, args: tuple) -> bool:
    """Whether the host must read the device's values, as the result or to know its shape."""
    if operator is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def _disturb(gradient: Tensor) -> None:
    """CUDA's attention adds its gradients atomically, so their last bits vary from run to run."""
    generator = torch.Generator()
    generator.seed()
    gradient *= 1 + torch.finfo(gradient.dtype).eps * torch.randint(2, gradient.shape, generator=generator)
