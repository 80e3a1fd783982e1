"""Calibrate a loaded model, and save the result where its workers will find it."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from denoised.errors import UserError
from denoised.files import prepare_to_write, write_whole
from denoised.model.calibration.fitting import Fitter
from denoised.model.calibration.flow_check import SMALL_PIXELS
from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import fitted
from denoised.model.sampling.fitted import Calibration
from denoised.settings import split_options

SEEDS_IF_SMALL, SEEDS_IF_LARGE = 128, 32


def default_path(source: str, checkpoint: Checkpoint) -> Path:
    """In the model's folder if it can be written to; else, as for a Hub model, in the cache."""
    folder = Path(split_options(source)[0]).expanduser()
    return folder / fitted.FILE_NAME if os.access(folder, os.W_OK) else fitted.cached_path(checkpoint)


def calibrate(pipeline: Pipeline, step_counts: Sequence[int], images: int | None, path: Path) -> Calibration:
    if pipeline.checkpoint.autoencoder:
        raise UserError("calibrating a latent model is not implemented; it is served with the general samplers")
    prepare_to_write(path.parent)
    samplers, latest = pipeline.samplers, pipeline.samplers.calibration
    still_valid = latest.fits if latest and latest.guidance == pipeline.checkpoint.metadata.guidance else {}
    is_small = math.prod(pipeline.codec.state_shape[1:]) <= SMALL_PIXELS
    images = images or (SEEDS_IF_SMALL if is_small else SEEDS_IF_LARGE)
    with Progress() as bar, explain_out_of_memory(f"{pipeline.device} is out of memory; free some, or lower --images"):
        fitter = Fitter(pipeline, images, lambda rows: bar.advance(task, rows))
        task = bar.add_task("calibrating", total=fitter.evaluations(step_counts))
        result = fitter.calibrate(step_counts, still_valid)
    if not samplers.flow_is_safe:
        result.default_steps = None
    write_whole(path, result.following(list(samplers.calibrations)).model_dump_json().encode())
    return result
