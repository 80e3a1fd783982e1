"""Calibrate a loaded model, and save the result where its workers will find it."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress

from denoised.errors import UserError
from denoised.files import prepare_to_write, write_whole
from denoised.model.calibration import placement
from denoised.model.calibration.checking import Checker
from denoised.model.calibration.fitting import Fitter
from denoised.model.calibration.flow_check import SMALL_PIXELS
from denoised.model.calibration.saved_tuning import SavedTuning
from denoised.model.calibration.tuning import Tuner, teacher_for
from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import fitted
from denoised.model.sampling.fitted import Calibration, Fit, Numbers
from denoised.settings import split_options

STEP_COUNTS, TUNED_STEP_COUNTS = (6, 8), (4,)
FIRST_SEED = 3_000_000_000  # Far from the seeds that people try and that benchmarks measure.
SEEDS_IF_SMALL, SEEDS_IF_LARGE = 128, 32
CHECKED_SHARE = 3 / 4  # Further seeds, as a share of the fitted ones, on which the result is measured.
COMPILE_FROM_MINUTES = 5  # Compiling the gradient takes two or more.


class Budget(NamedTuple):
    seconds: float
    may_compile: bool


def default_path(source: str, checkpoint: Checkpoint) -> Path:
    """In the model's folder if it can be written to; else, as for a Hub model, in the cache."""
    folder = Path(split_options(source)[0]).expanduser()
    return folder / fitted.FILE_NAME if os.access(folder, os.W_OK) else fitted.cached_path(checkpoint)


def calibrate(
    pipeline: Pipeline, step_counts: list[int], images: int | None, path: Path, tuning: Budget | None = None
) -> Calibration:
    """With a budget, the tables are then tuned by gradient, and the U-Net must have had its norms modulated."""
    checkpoint, samplers, latest = pipeline.checkpoint, pipeline.samplers, pipeline.samplers.calibration
    if checkpoint.autoencoder:
        raise UserError("calibrating a latent model is not implemented; it is served with the general samplers")
    prepare_to_write(path.parent)
    fits = dict(latest.fits) if latest and latest.guidance == checkpoint.metadata.guidance else {}
    is_small = math.prod(pipeline.codec.state_shape[1:]) <= SMALL_PIXELS
    images = images or (SEEDS_IF_SMALL if is_small else SEEDS_IF_LARGE)
    with Progress() as bar, explain_out_of_memory(f"{pipeline.device} is out of memory; free some, or lower --images"):
        run = _Run(pipeline, images, bar)
        made = run.tuned(step_counts, fits, tuning) if tuning else run.fitted(step_counts)
    fits = dict(sorted((fits | {len(fit.timesteps): fit for fit in made}).items()))
    holding = [steps for steps, fit in fits.items() if fit.wins and fit.quality.holds() and samplers.flow_is_safe]
    result = Calibration(
        fingerprint=checkpoint.fingerprint,
        guidance=checkpoint.metadata.guidance,
        default_steps=min(holding, default=None),
        fits=fits,
    )
    write_whole(path, result.following(list(samplers.calibrations)).model_dump_json().encode())
    for steps in step_counts:
        SavedTuning(checkpoint, steps).remove()
    return result


class _Run:
    def __init__(self, pipeline: Pipeline, images: int, bar: Progress) -> None:
        self._pipeline, self._bar = pipeline, bar
        self._fitted_seeds = range(FIRST_SEED, FIRST_SEED + images)
        self._checked_seeds = range(self._fitted_seeds.stop, self._fitted_seeds.stop + int(images * CHECKED_SHARE))

    def fitted(self, step_counts: list[int]) -> list[Fit]:
        return self._check(self._fit(step_counts, placement.HIGHEST_LAST_SIGMA))

    def tuned(self, step_counts: list[int], earlier: Mapping[int, Fit], budget: Budget) -> list[Fit]:
        """Each goes on from a run that was interrupted, or else from an earlier table, or else from a new fit."""
        pipeline = self._pipeline
        saved = {steps: SavedTuning(pipeline.checkpoint, steps) for steps in step_counts}
        starts = {steps: start for steps in step_counts if (start := saved[steps].start() or earlier.get(steps))}
        if missing := [steps for steps in step_counts if steps not in starts]:
            starts |= zip(missing, self._fit(missing, placement.HIGHEST_LAST_SIGMA_IF_TUNED), strict=True)
        for steps in step_counts:
            saved[steps].begin(starts[steps])
        seconds, tables = budget.seconds / len(step_counts), []
        for steps in step_counts:
            task = self._bar.add_task(f"tuning {steps} steps", total=seconds)
            tuner = Tuner(pipeline, starts[steps], teacher_for(pipeline, steps), budget.may_compile)
            for spent in tuner.tune(seconds, saved[steps].state_file):
                self._bar.update(task, completed=spent)
            tables += [starts[steps], tuner.numbers()]
        checked = self._check(tables)
        # A table that tuning has made worse stays as it was.
        return [
            max(pair, key=lambda fit: fit.quality.fidelity) for pair in zip(checked[::2], checked[1::2], strict=True)
        ]

    def _fit(self, step_counts: list[int], highest_last_sigma: float) -> list[Numbers]:
        fitter = Fitter(self._pipeline, self._fitted_seeds, lambda rows: self._bar.advance(task, rows))
        task = self._bar.add_task("fitting", total=fitter.evaluations(step_counts))
        return fitter.fit(step_counts, highest_last_sigma)

    def _check(self, tables: list[Numbers]) -> list[Fit]:
        checker = Checker(self._pipeline, self._checked_seeds, lambda rows: self._bar.advance(task, rows))
        task = self._bar.add_task("checking", total=checker.evaluations([len(each.timesteps) for each in tables]))
        return [checker.check(numbers) for numbers in tables]
