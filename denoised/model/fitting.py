"""Fit few-step sampler tables to a model, from its own many-step trajectories and no data."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model import timesteps as grids
from denoised.model.calibration import Calibration, Fit, Mix, fitted_table
from denoised.model.drawing import finish, start
from denoised.model.network import Network
from denoised.model.quality import compare, levels
from denoised.model.row import Row
from denoised.model.samplers import general_table, unipc
from denoised.model.schedule import Floats, Level
from denoised.model.spectrum import OFFSET_FREQUENCIES, BandMix, Spectrum, spectrum_of
from denoised.model.step import step
from denoised.model.table import Table

STEP_COUNTS = (6, 8)
TEACHER_STEPS = 40  # Third-order UniPC is then within about 50 dB of the converged solution.
FIRST_SEED = 3_000_000_000  # Far from the seeds that people try and that benchmarks measure.
SEARCH_STRIDES = np.array([0.5, 0.3, 0.2, 0.12])  # For each parameter of `_placement`, in log σ.
SEARCH_ROUNDS = 2
# From higher up, the last mix can only add texture evenly. That scores as well in PSNR, but leaves a faint
# grain on smooth surfaces, which a feature network sees at once.
HIGHEST_LAST_SIGMA = 0.09


class Fitter:
    """Fits on `images` seeds, searches timesteps on three eighths of them, and checks on further ones."""

    def __init__(self, network: Network, images: int, advance: Callable[[int], None]) -> None:
        self.network, self.checkpoint, self.advance = network, network.checkpoint, advance
        self.schedule, self.spectrum = (
            self.checkpoint.schedule,
            spectrum_of(self.checkpoint.shape, network.device),
        )
        self.fitted, self.searched, self.checked = images, images * 3 // 8, images * 3 // 4

    def evaluations(self, step_counts: Sequence[int]) -> int:
        """What `advance` will have been told by the end."""
        trials = 1 + SEARCH_ROUNDS * 2 * len(SEARCH_STRIDES)
        per_step = trials * self.searched + self.fitted + 2 * self.checked
        return (self.fitted + self.checked) * self._teacher_steps + per_step * sum(step_counts)

    def calibrate(self, step_counts: Sequence[int], earlier: Mapping[int, Fit]) -> Calibration:
        """Earlier fits of other step counts are kept."""
        self._run_teacher()
        shape, previous, fits = np.array([3.37, -2.45, 0.17, -0.44]), 6, dict(earlier)
        for steps in sorted(step_counts):
            # More steps reach further at both ends.
            shape = self._search(steps, shape + np.array([0.6, -1.6, 0, 0]) * math.log(steps / previous))
            fits[steps], previous = self._fit_and_check(self._placement(steps, shape)), steps
        fits = dict(sorted(fits.items()))
        return Calibration(
            fingerprint=self.checkpoint.fingerprint,
            guidance=self.checkpoint.notes.guidance,
            default_steps=next((steps for steps, fit in fits.items() if fit.wins and fit.quality.holds()), None),
            fits=fits,
        )

    @property
    def _teacher_steps(self) -> int:
        return min(TEACHER_STEPS, self.schedule.num_train_timesteps)

    def _begin(self, table: Table, count: int, first: int = 0) -> list[Row]:
        return start(self.checkpoint, table, range(FIRST_SEED + first, FIRST_SEED + first + count))

    def _step(self, rows: list[Row]) -> Iterator[Row]:
        for first in range(0, len(rows), self.network.batch):
            stepped = step(self.network, rows[first : first + self.network.batch])
            self.advance(len(stepped))
            yield from stepped

    def _run_teacher(self) -> None:
        steps = self._teacher_steps
        table = unipc(self.schedule, grids.karras(self.schedule, steps, grids.top(self.schedule, steps)), order=3)
        self._sigmas = self.schedule.sigma(table.timesteps)
        self._states, self._estimates = [], []
        rows = self._begin(table, self.fitted + self.checked)
        for _ in range(steps):
            self._states.append(torch.stack([row.x for row in rows[: self.fitted]]))
            rows = list(self._step(rows))
            self._estimates.append(torch.stack([row.estimate for row in rows[: self.fitted]]))
        self._pictures = torch.stack([row.x for row in rows])

    def _teacher_state(self, timestep: float) -> Tensor:
        """Cubic interpolation of y = x / a in log σ, whose slope is y − x₀."""
        sigma = float(self.schedule.sigma(timestep))
        above = int(np.clip((self._sigmas >= sigma).sum() - 1, 0, len(self._sigmas) - 2))
        stride = math.log(self._sigmas[above + 1] / self._sigmas[above])
        u = math.log(sigma / self._sigmas[above]) / stride
        y, y_next = (self._states[i] / float(Level(self._sigmas).a[i]) for i in (above, above + 1))
        slope, slope_next = y - self._estimates[above], y_next - self._estimates[above + 1]
        y = y + u * u * (3 - 2 * u) * (y_next - y) + stride * u * (1 - u) * ((1 - u) * slope - u * slope_next)
        return y * float(self.schedule.level(timestep).a)

    def _placement(self, steps: int, shape: Floats) -> list[float]:
        """Timesteps from four numbers: log σ at both ends, and two bends of the line between them."""
        high, low = np.clip([shape[0], min(shape[1], math.log(HIGHEST_LAST_SIGMA))], *np.log(self._sigmas[[-1, 0]]))
        u = np.linspace(0, 1, steps)
        curve = high + (low - high) * u + shape[2] * np.sin(np.pi * u) + shape[3] * np.sin(2 * np.pi * u)
        return grids.on_chain(self.schedule, self.schedule.timestep(np.exp(np.sort(curve)[::-1])).round(2)).tolist()

    def _search(self, steps: int, shape: Floats) -> Floats:
        """Move one number at a time, by shrinking strides, wherever a whole trial fit gets better."""

        def fidelity(candidate: Floats) -> float:
            _, pictures = self._fit(self._placement(steps, candidate), self.searched)
            return compare(levels(pictures), levels(self._pictures[: self.searched])).fidelity

        best = fidelity(shape)
        for strides in (SEARCH_STRIDES / 2**i for i in range(SEARCH_ROUNDS)):
            for move in np.diag(strides):
                if (score := fidelity(shape + move)) > best:
                    best, shape = score, shape + move
                else:
                    move = -move
                if (score := fidelity(shape + move)) > best:
                    best, shape = score, shape + move
        return shape

    def _fit(self, timesteps: list[float], count: int) -> tuple[list[BandMix], Tensor]:
        """Step by step, aim the student at the teacher's next state, given what the student really saw."""
        rows = self._begin(fitted_table(self.checkpoint, timesteps, []), count)
        terms, mixes = [self.spectrum.of(torch.stack([row.x for row in rows]))], []
        for timestep in timesteps:
            mixes.append(_least_squares(self.spectrum, terms, self._teacher_state(timestep)[:count]))
            rows = list(self._step([row._replace(x=x) for row, x in zip(rows, mixes[-1](terms), strict=True)]))
            terms.append(self.spectrum.of(torch.stack([row.estimate for row in rows])))
        mixes.append(_least_squares(self.spectrum, terms, self._pictures[:count]))
        return mixes, mixes[-1](terms)

    def _fit_and_check(self, timesteps: list[float]) -> Fit:
        mixes, _ = self._fit(timesteps, self.fitted)
        general = general_table(self.schedule, "unipc", len(timesteps))
        qualities = []
        for table in (fitted_table(self.checkpoint, timesteps, mixes), general):
            pictures = finish(self.network, self._begin(table, self.checked, self.fitted), self.network.batch)
            self.advance(self.checked * len(table))
            qualities.append(compare(levels(pictures), levels(self._pictures[self.fitted :])))
        stored = [Mix(gains=_short(mix.gains), offset=_short(mix.offset)) for mix in mixes]
        return Fit(timesteps=timesteps, mixes=stored, quality=qualities[0], general=qualities[1])


def _least_squares(spectrum: Spectrum, terms: list[Tensor], target: Tensor) -> BandMix:
    """The gains, band by band, and the constant that bring the terms closest to the target."""
    columns = torch.stack([*terms, spectrum.of(target)], dim=-1).double()
    means = columns.mean(dim=0)
    columns -= means
    products = torch.einsum("nchwi,nchwj->chwij", columns, columns).flatten(0, 2)
    sums = products.new_zeros(spectrum.bands, *products.shape[1:]).index_add_(0, spectrum.band.flatten(), products)
    ridge = 1e-6 * torch.eye(len(terms), device=sums.device)
    gains = torch.linalg.solve(sums[:, :-1, :-1] + ridge, sums[:, :-1, -1])
    offset = means[..., -1] - (gains[spectrum.band] * means[..., :-1]).sum(dim=-1)
    return BandMix(spectrum, gains.T.float(), offset[:, :OFFSET_FREQUENCIES, :OFFSET_FREQUENCIES].float())


def _short(numbers: Tensor) -> list:
    return numbers.double().round(decimals=5).tolist()
