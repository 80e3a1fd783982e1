"""Sampling under version 1 of the tables, for the jobs, PNGs and sets whose fingerprints name it."""

import hashlib
from functools import cached_property

import numpy as np

from denoised.model.repertoire import Repertoire
from denoised.model.samplers import GeneralSampler


class FirstRepertoire(Repertoire):
    """Its fingerprint covers all the tables of one calibration, so it holds at most one."""

    @cached_property
    def fingerprint(self) -> str:
        tables = [fit.numbers for fit in self.calibration.fits.values()] if self.calibration else []
        return hashlib.sha256(repr((self.checkpoint.first_fingerprint, 1, tables)).encode()).hexdigest()[:16]

    @cached_property
    def fitted_tables(self) -> dict:
        return {}

    @property
    def general_sampler(self) -> GeneralSampler:
        return self.checkpoint.notes.sampler or "unipc"

    def noise_salt(self, source: np.ndarray) -> int:
        return 0

    def _clips(self, sampler: str) -> bool:
        return False


def first_repertoires(current: Repertoire) -> list[Repertoire]:
    """One for each fingerprint that this model can have had: uncalibrated, and with each calibration of that time."""
    first = [each for each in current.calibrations if each.format == 1 and each.is_for(current.checkpoint)]
    choices = [[], *([calibration] for calibration in first)]
    return [FirstRepertoire(current.checkpoint, current.device, calibrations) for calibrations in choices]
