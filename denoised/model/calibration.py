"""The file that holds a model's fitted sampler tables, and where it is looked for."""

import logging
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from denoised.errors import UserError, describe
from denoised.files import cache_dir
from denoised.model.checkpoint import Checkpoint
from denoised.model.quality import Quality
from denoised.model.spectrum import BandMix, spectrum_of
from denoised.model.table import Table, tabulate

log = logging.getLogger(__name__)

FILE_NAME = "calibration.json"
SHIPPED = Path(__file__).with_name("calibrations")


class Mix(BaseModel):
    gains: list[list[float]]
    offset: list[list[list[float]]]


class Fit(BaseModel):
    """One step count: its table, and how it and the general solver did on seeds that were not fitted."""

    timesteps: list[float]
    mixes: list[Mix]
    quality: Quality
    general: Quality

    @property
    def wins(self) -> bool:
        return self.quality.fidelity > self.general.fidelity

    def table(self, checkpoint: Checkpoint, device: torch.device) -> Table:
        spectrum = spectrum_of(checkpoint.shape, device)
        mixes = [BandMix(spectrum, torch.tensor(mix.gains), torch.tensor(mix.offset)) for mix in self.mixes]
        return fitted_table(checkpoint, self.timesteps, mixes)


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    fingerprint: str
    guidance: float
    default_steps: int | None  # None where no fitted table is good enough to be the default.
    fits: dict[int, Fit]


def fitted_table(checkpoint: Checkpoint, timesteps: list[float], mixes: list[BandMix]) -> Table:
    plain = tabulate(checkpoint.schedule, np.array(timesteps), np.zeros(len(timesteps)))
    return Table(plain.timesteps, plain.columns, plain.estimates, tuple(mixes))


def cached_path(checkpoint: Checkpoint) -> Path:
    return cache_dir() / "calibrations" / f"{checkpoint.fingerprint}.json"


def find(checkpoint: Checkpoint) -> Calibration | None:
    """Look in the model's folder, then in this machine's cache, then among those shipped."""
    beside = [checkpoint.folder / FILE_NAME] if checkpoint.folder else []
    for path in filter(Path.exists, [*beside, cached_path(checkpoint), SHIPPED / cached_path(checkpoint).name]):
        try:
            calibration = Calibration.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise UserError(f"cannot read {path} ({describe(error):.200}); delete it, and calibrate again") from error
        if calibration.fingerprint == checkpoint.fingerprint:
            return calibration
        log.warning("ignoring %s: it was fitted to other weights; run `denoised calibrate` again", path)
    return None
