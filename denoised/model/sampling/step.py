"""The one step function: it advances rows of any mix of samplers and steps with one network call.

Every operation is elementwise and separately rounded (no fused multiply-add, no sum whose order a library
chooses) or runs on fixed tiles, so a row's bits do not depend on its neighbours.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.diffusion.forward import apply_readout
from denoised.model.networks.denoiser import Denoiser
from denoised.model.sampling.row import Row
from denoised.model.sampling.spectrum import BandMix
from denoised.model.sampling.table import READOUT, Column


def step(denoiser: Denoiser, rows: Sequence[Row]) -> list[Row]:
    x = torch.stack([row.x for row in rows])
    weights = _per_row(np.stack([row.recipe.table.columns[row.step] for row in rows]), x)
    x0, epsilon, variance = predict(denoiser, rows, x, weights)
    x0, epsilon = _constrain(rows, x, x0, epsilon, weights)
    x = _mix(rows, x, x0, epsilon, weights)
    x, generators = _add_noise(rows, x, variance, weights)
    stepped = []
    for row, state, estimate, generator in zip(rows, x, x0, generators, strict=True):
        history = (estimate, *row.history)[: row.recipe.table.depth - 1]
        stepped.append(Row(row.recipe, row.condition, row.step + 1, state, estimate, history, generator))
    return _mix_fitted(rows, stepped)


def predict(denoiser: Denoiser, rows: Sequence[Row], x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x₀, ε and the variance output (empty unless it is learned), with classifier-free guidance."""
    guided = [i for i, row in enumerate(rows) if row.recipe.is_guided]
    timesteps = [row.recipe.table.timesteps[row.step] for row in rows]
    timesteps += [timesteps[i] for i in guided]
    conditions = [row.condition for row in rows] + [rows[i].recipe.unconditional for i in guided]
    outputs = denoiser(torch.cat([x, _take(x, guided)]) if guided else x, timesteps, conditions)
    output, variance = outputs[: len(rows), : x.shape[1]], outputs[: len(rows), x.shape[1] :]
    if guided:
        [scale] = _per_row(np.array([[rows[i].recipe.guidance] for i in guided], dtype=np.float32), x)
        unconditioned = outputs[len(rows) :, : x.shape[1]]
        output = _put(output, guided, unconditioned + scale * (_take(output, guided) - unconditioned))
    x0, epsilon = apply_readout(weights[READOUT], x, output)
    return x0.clamp_(-weights[Column.CLIP], weights[Column.CLIP]), epsilon, variance


def _constrain(rows: Sequence[Row], x: Tensor, x0: Tensor, epsilon: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Outside an edit's mask x₀ is known. Any sampler then keeps that part at the right noise level."""
    masked = [i for i, row in enumerate(rows) if row.recipe.repaint is not None]
    if not masked:
        return x0, epsilon
    repaint = torch.stack([rows[i].recipe.repaint for i in masked])  # type: ignore[misc]
    source = torch.stack([rows[i].recipe.source for i in masked])  # type: ignore[misc]
    noise = (_take(x, masked) - _take(weights[Column.A], masked) * source) / _take(weights[Column.S], masked)
    return (
        _put(x0, masked, torch.where(repaint, _take(x0, masked), source)),
        _put(epsilon, masked, torch.where(repaint, _take(epsilon, masked), noise)),
    )


def _mix(rows: Sequence[Row], x: Tensor, x0: Tensor, epsilon: Tensor, weights: Tensor) -> Tensor:
    estimates = np.zeros((len(rows), max(row.recipe.table.depth for row in rows)), dtype=np.float32)
    for padded, row in zip(estimates, rows, strict=True):
        padded[: row.recipe.table.depth] = row.recipe.table.estimates[row.step]
    current, *earlier = _per_row(estimates, x)
    # ε enters even at weight 0, so that an infinite output ends as NaN and is not clipped into a picture.
    x = (weights[Column.KEEP] * x).add_(weights[Column.EPSILON] * epsilon).add_(current * x0)
    for age, weight in enumerate(earlier):
        if estimates[:, age + 1].any():
            x += weight * torch.stack([row.history[age] if age < len(row.history) else row.x for row in rows])
    return x


def _add_noise(rows: Sequence[Row], x: Tensor, variance: Tensor, weights: Tensor) -> tuple[Tensor, list[Tensor]]:
    states = [row.generator for row in rows]
    noisy = [i for i, row in enumerate(rows) if row.recipe.table.columns[row.step, Column.NOISE]]
    if not noisy:
        return x, states
    generator, noise = torch.Generator(), torch.zeros(x.shape)
    for i in noisy:
        noise[i].normal_(generator=generator.set_state(states[i]))
        states[i] = generator.get_state()
    scale = weights[Column.NOISE]
    if variance.numel():
        root = torch.where(weights[Column.LEARNED_ROOT] > 0, variance, 1).sqrt()
        # exp has no one correct rounding; from float64, its vector and scalar forms round alike.
        scale = scale * root * (weights[Column.LEARNED_SLOPE] * variance).double().exp().float()
    return x.add_(scale * noise.to(x.device, non_blocking=True)), states


def _mix_fitted(before: Sequence[Row], after: list[Row]) -> list[Row]:
    """Mix the rows of fitted tables by band. There are few such mixes, so many rows share each."""
    sharing: defaultdict[BandMix, list[int]] = defaultdict(list)
    for i, row in enumerate(after):
        if row.recipe.table.mixes:
            sharing[row.recipe.table.mixes[row.step]].append(i)
    for mix, members in sharing.items():
        newest = mix.spectrum.of(torch.stack([after[i].estimate for i in members]))
        earlier = [torch.stack(terms) for terms in zip(*(before[i].history for i in members), strict=True)]
        for i, image, spectrum in zip(members, mix([*earlier, newest]), newest, strict=True):
            after[i] = after[i]._replace(x=image, history=(*before[i].history, spectrum))
    return after


def _per_row(numbers: np.ndarray, like: Tensor) -> Tensor:
    """(rows, columns) on the host -> (columns, rows, 1, 1, 1) on the device."""
    return torch.from_numpy(numbers).to(like.device, non_blocking=True).T[..., None, None, None]


def _take(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor[torch.tensor(rows).to(tensor.device, non_blocking=True)]


def _put(tensor: Tensor, rows: list[int], values: Tensor) -> Tensor:
    return tensor.index_copy(0, torch.tensor(rows).to(tensor.device, non_blocking=True), values)
