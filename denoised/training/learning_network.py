"""A copy of a U-Net whose weights are tuned together with its table."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from denoised.model.calibration.student_network import has_bf16_gradients
from denoised.model.networks.denoiser import Condition, columns_of
from denoised.model.pipeline import Pipeline
from denoised.training.network import Conditioned
from denoised.training.optimiser import Optimiser

RATE_BY_WIDTH = 0.025  # The learning rate times the width of the first level.
BATCH_PIXELS = {"cpu": 16 * 32 * 32, "cuda": 64 * 32 * 32}  # Every step's activations are kept for the gradient.
MOST_BATCH = {"cpu": 16, "cuda": 64}


class LearningNetwork:
    """A `StudentNetwork`. It is evaluated unguided, and so learns to give in one call what guidance gives in two."""

    guidance = 1.0

    def __init__(self, pipeline: Pipeline, compiled: bool) -> None:
        kind, pixels = pipeline.device.type, math.prod(pipeline.checkpoint.shape[1:])
        self.batch = min(math.ceil(BATCH_PIXELS[kind] / pixels), MOST_BATCH[kind])
        self.unet = copy.deepcopy(pipeline.checkpoint.unet).requires_grad_()
        self.unet.to(memory_format=torch.channels_last)
        self._optimiser = Optimiser(self.unet)
        self._network = Conditioned(self.unet, has_bf16_gradients(pipeline), compiled)

    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return self._network.denoise(x, columns_of(self.unet, timesteps, conditions)).float()

    def learn(self, pace: float) -> None:
        nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0, foreach=True)
        self._optimiser.step(pace * RATE_BY_WIDTH / self.unet.config.block_out_channels[0])
        self.unet.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"weights": self.unet.state_dict(), "optimiser": self._optimiser.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.unet.load_state_dict(state["weights"])
        self._optimiser.restore(state["optimiser"])
