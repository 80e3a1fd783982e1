"""An optimiser for numbers whose effects on the loss differ ten-thousandfold."""

import torch
from torch import Tensor

MOMENTUM, VARIANCE_DECAY = 0.9, 0.98
LARGEST_STEP = 0.02


class EqualShares(torch.optim.Optimizer):
    """Adam moves every number about equally far. This moves each so far that all change the loss about equally.

    `lr` is the sum of those changes.
    """

    def __init__(self, numbers: Tensor) -> None:
        super().__init__([numbers], {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        [numbers] = group["params"]
        state, gradient = self.state[numbers], numbers.grad
        if not state:
            state.update(count=0, mean=torch.zeros_like(numbers), square=torch.zeros_like(numbers))
        state["count"] += 1
        mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
        square = state["square"].lerp_(gradient.square(), max(1 - VARIANCE_DECAY, 1 / state["count"]))
        effect = square.sqrt() + 1e-9
        numbers -= (group["lr"] / numbers.numel() / effect).clamp_max(LARGEST_STEP) * mean / effect
