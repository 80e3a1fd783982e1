"""Fit few-step sampler tables to a model, from its own many-step trajectories and no data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.calibration import placement
from denoised.model.codec import to_pixels
from denoised.model.diffusion.schedule import NoiseLevel
from denoised.model.pipeline import Pipeline, Progress
from denoised.model.sampling import timesteps as grids
from denoised.model.sampling.fitted import Calibration, Fit, Mix, fitted_table
from denoised.model.sampling.quality import Quality, compare
from denoised.model.sampling.row import Row, estimates_of, states_of
from denoised.model.sampling.samplers import FLOW_SAMPLER, general_table
from denoised.model.sampling.solvers import unipc
from denoised.model.sampling.spectrum import OFFSET_FREQUENCIES, BandMix, Spectrum, spectrum_of
from denoised.model.sampling.table import Table

STEP_COUNTS = (6, 8)
TEACHER_ORDER = 3
TEACHER_STEPS = 40  # UniPC of that order is then within about 50 dB of the converged solution.
FIRST_SEED = 3_000_000_000  # Far from the seeds that people try and that benchmarks measure.
SEARCHED_SHARE = 3 / 8  # Of the fitted seeds, those that each trial of timesteps is fitted on.
CHECKED_SHARE = 3 / 4  # Further seeds, as a share of the fitted ones, on which the result is measured.
RIDGE = 1e-6  # Keeps a band solvable when its terms are nearly the same.
STORED_DECIMALS = 5


class Fitter:
    def __init__(self, pipeline: Pipeline, images: int, progress: Progress) -> None:
        """`images` is the number of seeds to fit on."""
        self.pipeline, self.checkpoint, self.progress = pipeline, pipeline.checkpoint, progress
        self.schedule = self.checkpoint.schedule
        self.spectrum = spectrum_of(pipeline.codec.state_shape, pipeline.device)
        self.fitted, self.searched, self.checked = images, int(images * SEARCHED_SHARE), int(images * CHECKED_SHARE)

    def evaluations(self, step_counts: Sequence[int]) -> int:
        """What `progress` will have been told by the end."""
        checks = 2 * self.checked  # Of the fitted table, and of the general sampler.
        per_step = placement.TRIALS * self.searched + self.fitted + checks
        return (self.fitted + self.checked) * self._teacher_steps + per_step * sum(step_counts)

    def calibrate(self, step_counts: Sequence[int], earlier: Mapping[int, Fit]) -> Calibration:
        """Earlier fits of other step counts are kept."""
        self._run_teacher()
        fits = dict(earlier)
        for timesteps in placement.search(self.schedule, self._sigmas, step_counts, self._trial_fidelity):
            fits[len(timesteps)] = self._fit_and_check(timesteps)
        fits = dict(sorted(fits.items()))
        return Calibration(
            fingerprint=self.checkpoint.fingerprint,
            guidance=self.checkpoint.metadata.guidance,
            default_steps=next((steps for steps, fit in fits.items() if fit.wins and fit.quality.holds()), None),
            fits=fits,
        )

    @property
    def _teacher_steps(self) -> int:
        return min(TEACHER_STEPS, self.schedule.num_train_timesteps)

    def _begin(self, table: Table, count: int) -> list[Row]:
        return self.pipeline.begin(self.pipeline.recipe(table), range(FIRST_SEED, FIRST_SEED + count))

    def _run_teacher(self) -> None:
        steps = self._teacher_steps
        table = unipc(
            self.schedule, grids.karras(self.schedule, steps, grids.top(self.schedule, steps)), order=TEACHER_ORDER
        )
        self._sigmas = self.schedule.sigma(table.timesteps)
        self._states, self._estimates = [], []
        rows = self._begin(table, self.fitted + self.checked)
        for _ in range(steps):
            self._states.append(states_of(rows[: self.fitted]))
            rows = self.pipeline.step_all(rows, self.progress)
            self._estimates.append(estimates_of(rows[: self.fitted]))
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
        return _compare(pictures, self._pictures[: self.searched]).fidelity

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

    def _fit_and_check(self, timesteps: list[float]) -> Fit:
        mixes, _ = self._fit(timesteps, self.fitted)
        general = general_table(self.schedule, FLOW_SAMPLER, len(timesteps))
        seeds = range(FIRST_SEED + self.fitted, FIRST_SEED + self.fitted + self.checked)
        qualities = []
        for table in (fitted_table(self.checkpoint, timesteps, mixes), general):
            batches = self.pipeline.denoise(self.pipeline.recipe(table), seeds, progress=self.progress)
            qualities.append(_compare(torch.cat(list(batches)), self._pictures[self.fitted :]))
        stored = [Mix(gains=_short(mix.gains), offset=_short(mix.offset)) for mix in mixes]
        return Fit(timesteps=timesteps, mixes=stored, quality=qualities[0], general=qualities[1])


def _compare(pictures: Tensor, reference: Tensor) -> Quality:
    return compare(to_pixels(pictures.cpu().numpy()), to_pixels(reference.cpu().numpy()))


def _least_squares(spectrum: Spectrum, terms: list[Tensor], target: Tensor) -> BandMix:
    """The gains, band by band, and the constant that bring the terms closest to the target."""
    columns = torch.stack([*terms, spectrum.of(target)], dim=-1).double()
    means = columns.mean(dim=0)
    columns -= means
    products = torch.einsum("nchwi,nchwj->chwij", columns, columns).flatten(0, 2)
    sums = products.new_zeros(spectrum.bands, *products.shape[1:]).index_add_(0, spectrum.band.flatten(), products)
    ridge = RIDGE * torch.eye(len(terms), device=sums.device)
    gains = torch.linalg.solve(sums[:, :-1, :-1] + ridge, sums[:, :-1, -1])
    offset = means[..., -1] - (gains[spectrum.band] * means[..., :-1]).sum(dim=-1)
    return BandMix(spectrum, gains.T.float(), offset[:, :OFFSET_FREQUENCIES, :OFFSET_FREQUENCIES].float())


def _short(numbers: Tensor) -> list:
    return numbers.double().round(decimals=STORED_DECIMALS).tolist()
