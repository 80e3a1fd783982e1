"""Calibrate a loaded model, and save the result where its workers will find it."""

import os
from collections.abc import Mapping
from pathlib import Path

from rich.progress import Progress

from denoised.errors import UserError
from denoised.files import prepare_to_write, write_whole
from denoised.model.calibration import placement
from denoised.model.calibration.saved_tuning import SavedTuning
from denoised.model.calibration.stages import Stages
from denoised.model.calibration.student_network import FixedNetwork
from denoised.model.calibration.tuning import Budget
from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import fitted
from denoised.model.sampling.fitted import Calibration, Fit
from denoised.settings import split_options

STEP_COUNTS, TUNED_STEP_COUNTS = (6, 8), (4,)
FIDELITY_FOR_TEXTURE = 0.5  # The dB that tuning may give up to put texture in its place.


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
    if checkpoint.metadata.distilled:
        raise UserError("a distilled model has its table already; distil the original again for another step count")
    prepare_to_write(path.parent)
    fits = dict(latest.fits) if latest and latest.guidance == checkpoint.metadata.guidance else {}
    with Progress() as bar, explain_out_of_memory(f"{pipeline.device} is out of memory; free some, or lower --images"):
        stages = Stages(pipeline, images, bar)
        if tuning:
            made = _tuned(pipeline, stages, step_counts, fits, tuning)
        else:
            made = stages.check(stages.fit(step_counts, placement.HIGHEST_LAST_SIGMA))
    for fit in made:
        old = fits.get(steps := len(fit.timesteps))
        keeps_tuned = not tuning and old and old.adjustments and old.quality.fidelity > fit.quality.fidelity
        if not keeps_tuned:
            fits[steps] = fit
    fits = dict(sorted(fits.items()))
    holding = [steps for steps, fit in fits.items() if fit.wins and fit.quality.holds() and samplers.flow_is_safe]
    result = Calibration(
        fingerprint=checkpoint.fingerprint,
        guidance=checkpoint.metadata.guidance,
        default_steps=min(holding, default=None),
        fits=fits,
    )
    write_whole(path, result.following(list(samplers.calibrations)).model_dump_json().encode())
    for steps in step_counts if tuning else ():
        SavedTuning("table", checkpoint, steps).remove()
    return result


def _tuned(
    pipeline: Pipeline, stages: Stages, step_counts: list[int], earlier: Mapping[int, Fit], budget: Budget
) -> list[Fit]:
    """Each goes on from a run that was interrupted, or else from an earlier table, or else from a new fit."""
    saved = {steps: SavedTuning("table", pipeline.checkpoint, steps) for steps in step_counts}
    starts = {steps: start for steps in step_counts if (start := saved[steps].start() or earlier.get(steps))}
    if missing := [steps for steps in step_counts if steps not in starts]:
        starts |= zip(missing, stages.fit(missing, placement.HIGHEST_LAST_SIGMA_IF_TUNED), strict=True)
    for steps in step_counts:
        saved[steps].begin(starts[steps])
    network, seconds, tables = FixedNetwork(pipeline, budget.compiles), budget.seconds / len(step_counts), []
    for steps in step_counts:
        tables += [starts[steps], stages.tune(starts[steps], network, saved[steps], seconds)]
    checked = stages.check(tables)
    # A table that tuning has made worse stays as it was.
    return [
        tuned if tuned.quality.fidelity > start.quality.fidelity - FIDELITY_FOR_TEXTURE else start
        for start, tuned in zip(checked[::2], checked[1::2], strict=True)
    ]
