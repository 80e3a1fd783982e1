"""The file that holds a model's fitted sampler tables, and where it is looked for."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from denoised.errors import UserError, describe
from denoised.files import cache_dir
from denoised.model.checkpoints import Checkpoint
from denoised.model.sampling.quality import Quality
from denoised.model.sampling.spectrum import BandMix, spectrum_of
from denoised.model.sampling.table import Table, tabulate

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
    def numbers(self) -> tuple[list[float], list[tuple[list, list]]]:
        """All that decides its pictures."""
        return self.timesteps, [(mix.gains, mix.offset) for mix in self.mixes]

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(self.numbers).encode()).hexdigest()[:12]

    @property
    def wins(self) -> bool:
        return self.quality.fidelity > self.general.fidelity

    def table(self, checkpoint: Checkpoint) -> Table:
        spectrum = spectrum_of(checkpoint.state_shape, checkpoint.device)
        mixes = [BandMix(spectrum, torch.tensor(mix.gains), torch.tensor(mix.offset)) for mix in self.mixes]
        return fitted_table(checkpoint, self.timesteps, mixes)


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2] = 2
    fingerprint: str
    guidance: float
    default_steps: int | None  # None where no fitted table is good enough to be the default.
    fits: dict[int, Fit]
    made_at: float = 0  # Unix time. Format 1 lacks it, and so is the oldest.
    earlier: list["Calibration"] = Field([], repr=False)  # Kept because jobs, PNGs and sets name their tables.

    def is_for(self, checkpoint: Checkpoint) -> bool:
        return self.fingerprint == (checkpoint.first_fingerprint if self.format == 1 else checkpoint.fingerprint)

    def following(self, history: list["Calibration"]) -> "Calibration":
        """This one as the latest of them."""
        newest = max((calibration.made_at for calibration in history), default=0)
        return self.model_copy(update={"made_at": max(time.time(), newest + 1), "earlier": history})


def fitted_table(checkpoint: Checkpoint, timesteps: list[float], mixes: list[BandMix]) -> Table:
    plain = tabulate(checkpoint.schedule, np.array(timesteps), np.zeros(len(timesteps)))
    return Table(plain.timesteps, plain.columns, plain.estimates, tuple(mixes))


def cached_path(checkpoint: Checkpoint) -> Path:
    return cache_dir() / "calibrations" / f"{checkpoint.fingerprint}.json"


def history(checkpoint: Checkpoint) -> list[Calibration]:
    """Every calibration of these weights, the latest first: from the model's folder, the cache, and those shipped."""
    paths = [checkpoint.folder / FILE_NAME] if checkpoint.folder else []
    for folder in (cached_path(checkpoint).parent, SHIPPED):
        paths += [folder / f"{name}.json" for name in (checkpoint.fingerprint, checkpoint.first_fingerprint)]
    found: list[Calibration] = []
    for path in filter(Path.exists, paths):
        stored = _read(path)
        if not stored.is_for(checkpoint):
            log.warning("ignoring %s: it was fitted to another model; run `denoised calibrate` again", path)
            continue
        entries = [stored.model_copy(update={"earlier": []}), *stored.earlier]
        found += [entry for entry in entries if entry not in found]
    return sorted(found, key=lambda calibration: -calibration.made_at)


def _read(path: Path) -> Calibration:
    try:
        return Calibration.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"cannot read {path} ({describe(error):.200}); delete it, and calibrate again") from error
