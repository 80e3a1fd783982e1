"""The file that holds a model's fitted sampler tables, and where it is looked for."""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from denoised.errors import UserError, describe
from denoised.files import cache_dir
from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.denoiser import Adjustment
from denoised.model.sampling.quality import Quality
from denoised.model.sampling.spectrum import BandMix, spectrum_of
from denoised.model.sampling.table import Table, tabulate

log = logging.getLogger(__name__)

STORED_DECIMALS = 5
FILE_NAME = "calibration.json"
SHIPPED = Path(__file__).with_name("calibrations")


class Mix(BaseModel):
    gains: list[list[float]]
    offset: list[list[list[float]]]

    @classmethod
    def of(cls, mix: BandMix) -> Mix:
        gains, offset = (each.double().round(decimals=STORED_DECIMALS).tolist() for each in (mix.gains, mix.offset))
        return cls(gains=gains, offset=offset)


class Numbers(BaseModel):
    """All that decides a fitted table's pictures."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    timesteps: list[float]
    mixes: list[Mix]
    adjustments: list[bytes] = []  # A tuned table has one for each step, in fp16.

    @classmethod
    def of(cls, table: Table) -> Numbers:
        adjustments = [each.columns.detach().cpu().numpy().astype("<f2").tobytes() for each in table.adjustments]
        return cls(timesteps=table.timesteps.tolist(), mixes=list(map(Mix.of, table.mixes)), adjustments=adjustments)

    @property
    def numbers(self) -> tuple:
        return self.timesteps, [(mix.gains, mix.offset) for mix in self.mixes], *self.adjustments

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(self.numbers).encode()).hexdigest()[:12]

    def table(self, checkpoint: Checkpoint) -> Table:
        spectrum = spectrum_of(checkpoint.state_shape, checkpoint.device)
        mixes = [BandMix(spectrum, torch.tensor(mix.gains), torch.tensor(mix.offset)) for mix in self.mixes]
        columns = (torch.from_numpy(np.frombuffer(each, "<f2").astype(np.float32)) for each in self.adjustments)
        adjustments = [Adjustment(each.to(checkpoint.device)) for each in columns]
        return fitted_table(checkpoint, self.timesteps, mixes, adjustments)


class Fit(Numbers):
    """One step count: its table, and how it and the general solver did on seeds that were not fitted."""

    quality: Quality
    general: Quality

    @property
    def wins(self) -> bool:
        return self.quality.fidelity > self.general.fidelity


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2, 3] = 3  # 3 has tuned tables.
    fingerprint: str
    guidance: float
    default_steps: int | None  # None where no fitted table is good enough to be the default.
    fits: dict[int, Fit]
    made_at: float = 0  # Unix time. Format 1 lacks it, and so is the oldest.
    earlier: list[Calibration] = Field([], repr=False)  # Kept because jobs, PNGs and sets name their tables.

    @property
    def is_tuned(self) -> bool:
        """Whether it needs a U-Net with modulated norms."""
        return any(fit.adjustments for fit in self.fits.values())

    def is_for(self, checkpoint: Checkpoint) -> bool:
        return self.fingerprint == (checkpoint.first_fingerprint if self.format == 1 else checkpoint.fingerprint)

    def following(self, history: list[Calibration]) -> Calibration:
        """This one as the latest of them."""
        newest = max((calibration.made_at for calibration in history), default=0)
        return self.model_copy(update={"made_at": max(time.time(), newest + 1), "earlier": history})


def fitted_table(
    checkpoint: Checkpoint, timesteps: list[float], mixes: Sequence[BandMix], adjustments: Sequence[Adjustment] = ()
) -> Table:
    plain = tabulate(checkpoint.schedule, np.array(timesteps), np.zeros(len(timesteps)))
    return Table(plain.timesteps, plain.columns, plain.estimates, tuple(mixes), tuple(adjustments))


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
