"""One image on its way from noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from denoised.jobs.request import class_of, evaluations_per_step
from denoised.model.networks.denoiser import Condition
from denoised.model.sampling.noise import Noise, draw_ahead
from denoised.model.sampling.planes import Plane, PlanePool, gather
from denoised.model.sampling.table import Column, Table
from denoised.model.transfers import upload


class KeptPixels(NamedTuple):
    """The part of an edit's picture that is put back after decoding, where a codec would not give it exactly."""

    pixels: np.ndarray  # (H, W, C)
    where: np.ndarray  # (H, W, 1)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What the images of one request share."""

    table: Table
    conditions: Sequence[Condition] = (0,)  # Seeds take them in turn.
    guidance: float = 1.0
    unconditional: Condition = 0  # What guidance steers away from.
    source: Tensor | None = None  # An edit's picture, as a state.
    repaint: Tensor | None = None  # Where it is false, the source stays.
    state_shape: tuple[int, int, int] | None = None  # If it is not the model's own.
    kept: KeptPixels | None = None
    noise_salt: int = 0  # Mixed into each seed.

    @property
    def is_guided(self) -> bool:
        return evaluations_per_step(self.guidance) > 1


class Row(NamedTuple):
    """Never changed in place, so another thread may save or preview it, and a failed step loses nothing."""

    recipe: Recipe
    condition: Condition
    noise: Noise
    step: int
    x: Plane
    estimate: Plane  # The latest x₀.
    history: tuple[Plane, ...]  # What later steps mix: earlier estimates, or a fitted table's spectra.

    @property
    def done(self) -> bool:
        return self.step == len(self.recipe.table)

    def stepped(self, x: Plane, estimate: Plane, history: tuple[Plane, ...]) -> Row:
        return Row(self.recipe, self.condition, self.noise, self.step + 1, x, estimate, history)


def begin(recipe: Recipe, seeds: Sequence[int], pool: PlanePool, start: Tensor | None = None) -> list[Row]:
    """`start` replaces the seeds' first draw; any later noise is still theirs."""
    table = recipe.table
    noises = [Noise(seed ^ recipe.noise_salt, pool.shape, table.draws_before[-1]) for seed in seeds]
    own = np.stack([noise.take(0) for noise in noises])
    draw_ahead(noises)
    x, history = upload(own, pool.device) if start is None else start.to(pool.device), []
    if recipe.source is not None:
        # An edit at strength 0 has no steps, and its rows are done as they begin.
        a, s = table.columns[0, [Column.A, Column.S]].tolist() if len(table) else (1, 0)
        x = a * recipe.source + s * x
    elif table.start_scale != 1:
        x = table.start_scale * x
    elif table.mixes:
        # Near the top the process is all but Gaussian, so the first stretch needs no network.
        history = [table.mixes[0].spectrum.of(x)]
        x = table.mixes[0](history)
    return [
        Row(recipe, class_of(seed, recipe.conditions), noise, 0, state, state, tuple(terms))
        for seed, noise, state, *terms in zip(seeds, noises, *pool.store(x, *history), strict=True)
    ]


def states_of(rows: Sequence[Row]) -> Tensor:
    return gather([row.x for row in rows])


def estimates_of(rows: Sequence[Row]) -> Tensor:
    return gather([row.estimate for row in rows])
