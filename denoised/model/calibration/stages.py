"""Fit, tune and check few-step tables, each with a progress bar."""

import math

from rich.progress import Progress

from denoised.model.calibration.checking import Checker
from denoised.model.calibration.fitting import Fitter
from denoised.model.calibration.flow_check import SMALL_PIXELS
from denoised.model.calibration.saved_tuning import SavedTuning
from denoised.model.calibration.student_network import StudentNetwork
from denoised.model.calibration.tuning import Tuner
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.fitted import Fit, Numbers

FIRST_SEED = 3_000_000_000  # Far from the seeds that people try and that benchmarks measure.
SEEDS_IF_SMALL, SEEDS_IF_LARGE = 128, 32
CHECKED_SHARE = 3 / 4  # Further seeds, as a share of the fitted ones, on which the result is measured.


class Stages:
    def __init__(self, pipeline: Pipeline, images: int | None, bar: Progress) -> None:
        self._pipeline, self._bar = pipeline, bar
        is_small = math.prod(pipeline.codec.state_shape[1:]) <= SMALL_PIXELS
        images = images or (SEEDS_IF_SMALL if is_small else SEEDS_IF_LARGE)
        self._fitted_seeds = range(FIRST_SEED, FIRST_SEED + images)
        self._checked_seeds = range(self._fitted_seeds.stop, self._fitted_seeds.stop + int(images * CHECKED_SHARE))

    def fit(self, step_counts: list[int], highest_last_sigma: float) -> list[Numbers]:
        fitter = Fitter(self._pipeline, self._fitted_seeds, lambda rows: self._bar.advance(task, rows))
        task = self._bar.add_task("fitting", total=fitter.evaluations(step_counts))
        return fitter.fit(step_counts, highest_last_sigma)

    def tune(self, start: Numbers, network: StudentNetwork, saved: SavedTuning, seconds: float) -> Numbers:
        steps = len(start.timesteps)
        task = self._bar.add_task(f"tuning {steps} steps", total=seconds)
        tuner = Tuner(self._pipeline, start, network)
        for spent in tuner.tune(seconds, saved.state_file):
            self._bar.update(task, completed=spent)
        return tuner.numbers()

    def check(self, tables: list[Numbers], student: Pipeline | None = None) -> list[Fit]:
        """`student` is the model that the tables are for, if it is another."""
        checker = Checker(self._pipeline, self._checked_seeds, lambda rows: self._bar.advance(task, rows))
        task = self._bar.add_task("checking", total=checker.evaluations([len(each.timesteps) for each in tables]))
        return [checker.check(numbers, student or self._pipeline) for numbers in tables]
