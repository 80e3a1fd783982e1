"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` always multiplies in bf16, which is very slow where it is emulated. In bf16 this gives the
same bits as torch's, with its `match_rms_adamw` rate and no weight decay, so older runs resume exactly.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Takes each singular value s to a·s + b·s³ + c·s⁵.
_ADAM_RMS = 0.2  # The usual size of Adam's update, to which ours is scaled (Liu et al. 2025).


class Muon:
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.state: dict[Tensor, dict[str, Tensor]] = {matrix: {} for matrix in matrices}
        self._dtype = dtype

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for matrix, state in self.state.items():
            assert matrix.grad is not None
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix.grad)
            momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - MOMENTUM)
            nesterov = matrix.grad.lerp(momentum, MOMENTUM)
            scale = _ADAM_RMS * math.sqrt(max(matrix.shape))
            matrix.add_(_orthogonalise(nesterov.to(self._dtype)), alpha=-learning_rate * scale)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:  # The wide way round has the smaller Gram matrix.
        return _orthogonalise(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
