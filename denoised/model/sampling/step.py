"""The one step function: it advances rows of any mix of samplers and steps with one network call.

Every operation is elementwise and separately rounded (no fused multiply-add, no sum whose order a library
chooses) or runs on fixed tiles, so a row's bits do not depend on its neighbours. None waits for the device, and
outside the network their number does not grow with the rows or with how many different steps they are at.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from denoised.model.diffusion.forward import apply_readout
from denoised.model.networks.denoiser import Denoiser
from denoised.model.sampling.noise import draw_ahead
from denoised.model.sampling.planes import gather
from denoised.model.sampling.row import Row
from denoised.model.sampling.subset import Subset
from denoised.model.sampling.table import READOUT, X0_READOUT, Column, Table
from denoised.model.transfers import upload

# After a table's own columns come the guidance, and the weight of each estimate of x₀, the newest first.
GUIDANCE, ESTIMATES = len(Column), len(Column) + 1


class Batch(NamedTuple):
    rows: Sequence[Row]
    numbers: np.ndarray  # (columns, N), on the host.
    weights: Tensor  # The same on the device, as (columns, N, 1, 1, 1).
    x: Tensor
    history: Tensor  # (depth, N, C, H, W). A shorter one is padded with planes that get no weight.

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Batch:
        depth = max(len(row.history) for row in rows)
        planes = [row.x for row in rows]
        planes += [row.history[age] if age < len(row.history) else row.x for age in range(depth) for row in rows]
        gathered = gather(planes).unflatten(0, (1 + depth, -1))
        numbers = np.zeros((len(rows), ESTIMATES + max(row.recipe.table.depth for row in rows)), dtype=np.float32)
        for own, row in zip(numbers, rows, strict=True):
            table = row.recipe.table
            own[:GUIDANCE], own[GUIDANCE] = table.columns[row.step], row.recipe.guidance
            own[ESTIMATES : ESTIMATES + table.depth] = table.estimates[row.step]
        weights = upload(numbers, gathered.device).T[..., None, None, None]
        return cls(rows, numbers.T, weights, gathered[0], gathered[1:])

    def part(self, rows: slice) -> Batch:
        return Batch(self.rows[rows], self.numbers[:, rows], self.weights[:, rows], self.x[rows], self.history[:, rows])


def step(denoiser: Denoiser, rows: Sequence[Row]) -> list[Row]:
    """The rows must be of one pool."""
    # The general samplers' rows are updated together, and so are those of each fitted table.
    groups: dict[Table | None, list[int]] = {}
    for place, row in enumerate(rows):
        groups.setdefault(row.recipe.table if row.recipe.table.mixes else None, []).append(place)
    batch = Batch.of([rows[place] for places in groups.values() for place in places])
    output, variance = _predict(denoiser, batch)
    stepped, first = list(rows), 0
    for fitted_table, places in groups.items():
        own = slice(first, first := first + len(places))
        if fitted_table:
            updated = _update_by_band(batch.part(own), output[own], fitted_table)
        else:
            updated = _update(batch.part(own), output[own], variance[own])
        for place, row in zip(places, updated, strict=True):
            stepped[place] = row
    return stepped


def _predict(denoiser: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
    """The network's prediction with classifier-free guidance, and its variance output, empty unless it is learned."""
    rows, x, channels = batch.rows, batch.x, batch.x.shape[1]
    guided = Subset([row.recipe.is_guided for row in rows], x.device)
    evaluated = [(row, row.condition) for row in rows] + [(row, row.recipe.unconditional) for row in guided.of(rows)]
    timesteps = [row.recipe.table.timesteps[row.step] for row, _ in evaluated]
    conditions = [row.recipe.table.condition(row.step, condition) for row, condition in evaluated]
    outputs = denoiser(torch.cat([x, guided.take(x)]) if guided else x, timesteps, conditions)
    output, variance = outputs[: len(rows), :channels], outputs[: len(rows), channels:]
    if guided:
        scale, unconditioned = guided.take(batch.weights[GUIDANCE]), outputs[len(rows) :, :channels]
        output = guided.put(output, unconditioned + scale * (guided.take(output) - unconditioned))
    return output, variance


def _update(batch: Batch, output: Tensor, variance: Tensor) -> list[Row]:
    x0, epsilon = apply_readout(batch.weights[READOUT], batch.x, output)
    if np.isfinite(batch.numbers[Column.CLIP]).any():
        x0 = x0.clamp(-batch.weights[Column.CLIP], batch.weights[Column.CLIP])
    x0, epsilon = _constrain(batch, x0, epsilon)
    x = _add_noise(batch, _mix(batch, x0, epsilon), variance)
    return [
        row.stepped(state, estimate, (estimate, *row.history)[: row.recipe.table.depth - 1])
        for row, state, estimate in zip(batch.rows, *batch.rows[0].x.pool.store(x, x0), strict=True)
    ]


def _constrain(batch: Batch, x0: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Outside an edit's mask x₀ is known. Any sampler then keeps that part at the right noise level."""
    masked = Subset([row.recipe.repaint is not None for row in batch.rows], x0.device)
    if not masked:
        return x0, epsilon
    repaint = torch.stack([row.recipe.repaint for row in masked.of(batch.rows)])  # type: ignore[misc]
    source = torch.stack([row.recipe.source for row in masked.of(batch.rows)])  # type: ignore[misc]
    a, s = masked.take(batch.weights[Column.A]), masked.take(batch.weights[Column.S])
    noise = (masked.take(batch.x) - a * source) / s
    return (
        masked.put(x0, torch.where(repaint, masked.take(x0), source)),
        masked.put(epsilon, torch.where(repaint, masked.take(epsilon), noise)),
    )


def _mix(batch: Batch, x0: Tensor, epsilon: Tensor) -> Tensor:
    weights = batch.weights
    # ε enters even at weight 0, so that an infinite output ends as NaN and is not clipped into a picture.
    x = (weights[Column.KEEP] * batch.x).add_(weights[Column.EPSILON] * epsilon).add_(weights[ESTIMATES] * x0)
    for column, earlier in zip(range(ESTIMATES + 1, len(weights)), batch.history, strict=False):
        if batch.numbers[column].any():
            x += weights[column] * earlier
    return x


def _add_noise(batch: Batch, x: Tensor, variance: Tensor) -> Tensor:
    noisy = np.flatnonzero(batch.numbers[Column.NOISE]).tolist()
    if not noisy:
        return x
    noise = np.zeros(x.shape, dtype=np.float32)
    for place in noisy:
        row = batch.rows[place]
        noise[place] = row.noise.take(row.recipe.table.draws_before[row.step])
    draw_ahead(batch.rows[place].noise for place in noisy)
    scale = batch.weights[Column.NOISE]
    if variance.numel():
        root = torch.where(batch.weights[Column.LEARNED_ROOT] > 0, variance, 1).sqrt()
        # exp has no one correct rounding; from float64, its vector and scalar forms round alike.
        scale = scale * root * (batch.weights[Column.LEARNED_SLOPE] * variance).double().exp().float()
    return x.add_(scale * upload(noise, x.device))


def _update_by_band(batch: Batch, output: Tensor, table: Table) -> list[Row]:
    [x0] = apply_readout(batch.weights[X0_READOUT], batch.x, output)
    mixes, newest = table.stacked_mixes, table.mixes[0].spectrum.of(x0)
    x = mixes([row.step + 1 for row in batch.rows], batch.history, newest)
    return [
        row.stepped(state, estimate, (*row.history, spectrum))
        for row, state, estimate, spectrum in zip(batch.rows, *batch.rows[0].x.pool.store(x, x0, newest), strict=True)
    ]
