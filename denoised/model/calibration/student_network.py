"""The network that a table is tuned around."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from denoised.model.networks.denoiser import Condition, Denoiser, columns_of
from denoised.model.networks.fusion import fused
from denoised.model.pipeline import Pipeline
from denoised.model.runtime import devices, jit

LEAST_BATCH, MOST_BATCH = 4, 16


class StudentNetwork(Denoiser, Protocol):
    """Gradients pass through it, to the state and to the condition."""

    guidance: float  # What it is evaluated with.
    batch: int  # Pictures in a step of tuning.

    def learn(self, pace: float) -> None:
        """Use up its own gradients, at this share of the highest rate."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class FixedNetwork:
    """The model's own weights, in their fused form."""

    def __init__(self, pipeline: Pipeline, compiled: bool) -> None:
        self._unet, self.guidance = pipeline.checkpoint.unet, pipeline.checkpoint.metadata.guidance
        self.batch = min(max(pipeline.batch // 8, LEAST_BATCH), MOST_BATCH)
        tuned = fused(self._unet, torch.bfloat16 if has_bf16_gradients(pipeline) else torch.float32, compiled)
        self._network = jit.compiled(tuned, pipeline.device) if compiled else tuned

    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return self._network(x, columns_of(self._unet, timesteps, conditions))

    def learn(self, pace: float) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


def has_bf16_gradients(pipeline: Pipeline) -> bool:
    """Otherwise they are in fp32, since in fp16 they would underflow."""
    return devices.float_precision(pipeline.precision, pipeline.device) == "bf16"
