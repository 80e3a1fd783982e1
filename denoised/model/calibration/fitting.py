"""Fit few-step sampler tables to a model by least squares, from its own many-step trajectories and no data."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.calibration import placement
from denoised.model.calibration.checking import quality_of, teacher_table
from denoised.model.diffusion.schedule import NoiseLevel
from denoised.model.pipeline import Pipeline, Progress
from denoised.model.sampling.fitted import Numbers, fitted_table
from denoised.model.sampling.row import Row, estimates_of, states_of
from denoised.model.sampling.spectrum import OFFSET_FREQUENCIES, BandMix, Spectrum, spectrum_of
from denoised.model.sampling.table import Table

SEARCHED_SHARE = 3 / 8  # Of the fitted seeds, those that each trial of timesteps is fitted on.
RIDGE = 1e-6  # Keeps a band solvable when its terms are nearly the same.


class Fitter:
    def __init__(self, pipeline: Pipeline, seeds: range, progress: Progress) -> None:
        self.pipeline, self.checkpoint, self.seeds, self.progress = pipeline, pipeline.checkpoint, seeds, progress
        self.schedule = self.checkpoint.schedule
        self.spectrum = spectrum_of(pipeline.codec.state_shape, pipeline.device)
        self.searched, self._teacher = int(len(seeds) * SEARCHED_SHARE), teacher_table(self.schedule)

    def evaluations(self, step_counts: Sequence[int]) -> int:
        """What `progress` will have been told by the end."""
        per_step = placement.TRIALS * self.searched + len(self.seeds)
        return len(self.seeds) * len(self._teacher) + per_step * sum(step_counts)

    def fit(self, step_counts: Sequence[int], highest_last_sigma: float) -> list[Numbers]:
        self._run_teacher()
        found = placement.search(self.schedule, self._sigmas, step_counts, highest_last_sigma, self._trial_fidelity)
        return [
            Numbers.of(fitted_table(self.checkpoint, timesteps, self._fit(timesteps, len(self.seeds))[0]))
            for timesteps in found
        ]

    def _begin(self, table: Table, count: int) -> list[Row]:
        return self.pipeline.begin(self.pipeline.recipe(table), self.seeds[:count])

    def _run_teacher(self) -> None:
        self._sigmas = self.schedule.sigma(self._teacher.timesteps)
        self._states, self._estimates = [], []
        rows = self._begin(self._teacher, len(self.seeds))
        while not rows[0].done:
            self._states.append(states_of(rows))
            rows = self.pipeline.step_all(rows, self.progress)
            self._estimates.append(estimates_of(rows))
        self._pictures = states_of(rows)

    def _teacher_state(self, timestep: float) -> Tensor:
        """Cubic Hermite interpolation of y = x / a in log σ, whose slope is y − x₀."""
        sigma = float(self.schedule.sigma(timestep))
        above = int(np.clip((self._sigmas >= sigma).sum() - 1, 0, len(self._sigmas) - 2))
        stride = math.log(self._sigmas[above + 1] / self._sigmas[above])
        u = math.log(sigma / self._sigmas[above]) / stride
        y, y_next = (self._states[i] / float(NoiseLevel(self._sigmas).a[i]) for i in (above, above + 1))
        slope, slope_next = y - self._estimates[above], y_next - self._estimates[above + 1]
        y = y + u * u * (3 - 2 * u) * (y_next - y) + stride * u * (1 - u) * ((1 - u) * slope - u * slope_next)
        return y * float(self.schedule.level(timestep).a)

    def _trial_fidelity(self, timesteps: list[float]) -> float:
        _, pictures = self._fit(timesteps, self.searched)
        return quality_of(pictures, self._pictures[: self.searched]).fidelity

    def _fit(self, timesteps: list[float], count: int) -> tuple[list[BandMix], Tensor]:
        """Step by step, aim the student at the teacher's next state, given what the student really saw."""
        rows = self._begin(fitted_table(self.checkpoint, timesteps, []), count)
        terms, mixes = [self.spectrum.of(states_of(rows))], []
        for timestep in timesteps:
            mixes.append(_least_squares(self.spectrum, terms, self._teacher_state(timestep)[:count]))
            [states] = rows[0].x.pool.store(mixes[-1](terms))
            rows = [row._replace(x=x) for row, x in zip(rows, states, strict=True)]
            rows = self.pipeline.step_all(rows, self.progress)
            terms.append(self.spectrum.of(estimates_of(rows)))
        mixes.append(_least_squares(self.spectrum, terms, self._pictures[:count]))
        return mixes, mixes[-1](terms)


def _least_squares(spectrum: Spectrum, terms: list[Tensor], target: Tensor) -> BandMix:
    """The gains, band by band, and the constant that bring the terms closest to the target."""
    columns = torch.stack([*terms, spectrum.of(target)], dim=-1).double()
    means = columns.mean(dim=0)
    columns -= means
    products = torch.einsum("nchwi,nchwj->chwij", columns, columns)
    sums = spectrum.band_sums(products)
    ridge = RIDGE * torch.eye(len(terms), device=sums.device)
    gains = torch.linalg.solve(sums[:, :-1, :-1] + ridge, sums[:, :-1, -1])
    offset = means[..., -1] - (gains[spectrum.band] * means[..., :-1]).sum(dim=-1)
    return BandMix(spectrum, gains.T.float(), offset[:, :OFFSET_FREQUENCIES, :OFFSET_FREQUENCIES].float())
