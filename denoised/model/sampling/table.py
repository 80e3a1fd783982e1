"""A sampler as data: for each network evaluation, a noise level and the coefficients of one step."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoised.model.diffusion.schedule import Floats, Schedule
from denoised.model.networks.denoiser import Adjusted, Adjustment, Condition
from denoised.model.sampling.spectrum import BandMix, StackedMixes


class Column(IntEnum):
    """One step is  x ← KEEP·x + EPSILON·ε + Σⱼ estimates[j]·(x₀ of j steps ago) + NOISE·z."""

    X0_FROM_X = 0
    X0_FROM_OUTPUT = 1
    EPSILON_FROM_X = 2
    EPSILON_FROM_OUTPUT = 3
    A = 4  # The level that is evaluated: x = A x₀ + S ε.
    S = 5
    CLIP = 6  # x₀ is held within ± this.
    KEEP = 7
    EPSILON = 8
    NOISE = 9
    # Where the network has a variance output v, NOISE is multiplied by exp(SLOPE·v) and, if ROOT, by √v.
    LEARNED_SLOPE = 10
    LEARNED_ROOT = 11


READOUT = slice(Column.X0_FROM_X, Column.EPSILON_FROM_OUTPUT + 1)
X0_READOUT = slice(Column.X0_FROM_X, Column.X0_FROM_OUTPUT + 1)


@dataclass(frozen=True, eq=False)
class Table:
    timesteps: Floats  # (steps,)
    columns: NDArray[np.float32]  # (steps, len(Column))
    estimates: NDArray[np.float32]  # (steps, depth)
    # A fitted table mixes by frequency band instead: once before the first evaluation, then after each.
    mixes: tuple[BandMix, ...] = field(default=(), repr=False)
    adjustments: tuple[Adjustment, ...] = field(default=(), repr=False)  # A tuned table has one for each step.
    start_scale: float = 1.0  # Of the starting noise.

    def __len__(self) -> int:
        return len(self.timesteps)

    @cached_property
    def depth(self) -> int:
        """How many estimates of x₀ a step mixes, the current one included."""
        return self.estimates.shape[1]

    @cached_property
    def draws_before(self) -> list[int]:
        """For each step and for the end, how many draws of noise an image has used, the starting one included."""
        return np.cumsum([True, *(self.columns[:, Column.NOISE] != 0)]).tolist()

    @cached_property
    def stacked_mixes(self) -> StackedMixes:
        return StackedMixes(self.mixes)

    def condition(self, step: int, condition: Condition) -> Condition:
        return Adjusted(condition, self.adjustments[step]) if self.adjustments else condition


def tabulate(
    schedule: Schedule, timesteps: Floats, estimates: ArrayLike, clip: float = np.inf, **weights: ArrayLike
) -> Table:
    """Round float64 coefficients into a table. `weights` are named after `Column`s; the others are 0."""
    level = schedule.level(timesteps)
    columns = np.zeros((len(timesteps), len(Column)))
    columns[:, READOUT] = schedule.readout(level)
    for name, values in {"a": level.a, "s": level.s, "clip": clip, **weights}.items():
        columns[:, Column[name.upper()]] = values
    history = np.asarray(estimates, dtype=np.float32).reshape(len(timesteps), -1)
    return Table(timesteps, columns.astype(np.float32), history)


NO_STEPS = Table(np.zeros(0), np.zeros((0, len(Column)), np.float32), np.zeros((0, 1), np.float32))


def clipped(table: Table, bound: float) -> Table:
    """The same steps with x₀ held within ±`bound`, and ε written as (x − a x₀) / s so that this holds for it too."""
    columns, estimates = table.columns.copy(), table.estimates.copy()
    columns[:, Column.CLIP] = bound
    share = columns[:, Column.EPSILON] / columns[:, Column.S]
    columns[:, Column.KEEP] += share
    columns[:, Column.EPSILON] = 0
    estimates[:, 0] -= share * columns[:, Column.A]
    return replace(table, columns=columns, estimates=estimates)


def resampled(schedule: Schedule, table: Table, visits: int) -> Table:
    """Evaluate each level `visits` times, stepping down and noising back up between (RePaint, Lugmayr 2022)."""
    now = schedule.level(table.timesteps)
    # Fresh noise is added mostly at high levels, where the fill adapts to its surroundings. At low ones it only blurs.
    kept = 1 - now.s * (1 - now.following().sigma / now.sigma)
    stay = tabulate(schedule, table.timesteps, now.a, epsilon=now.s * kept, noise=now.s * np.sqrt(1 - kept**2))
    stay.columns[:, Column.CLIP] = table.columns[:, Column.CLIP]
    columns = np.repeat(stay.columns, visits, axis=0)
    columns[visits - 1 :: visits] = table.columns
    estimates = np.zeros((len(columns), (table.depth - 1) * visits + 1), dtype=np.float32)
    estimates[:, 0] = np.repeat(now.a, visits)
    estimates[visits - 1 :: visits, ::visits] = table.estimates
    return Table(np.repeat(table.timesteps, visits), columns, estimates)
