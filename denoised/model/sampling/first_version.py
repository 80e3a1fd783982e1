"""Sampling under version 1 of the tables, for the jobs, PNGs and sets whose fingerprints name it."""

import hashlib
from functools import cached_property

import numpy as np

from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.samplers import FLOW_SAMPLER


class FirstSamplerSet(SamplerSet):
    """Its fingerprint covers all the tables of one calibration, so it holds at most one."""

    @cached_property
    def fingerprint(self) -> str:
        tables = [fit.numbers for fit in self.calibration.fits.values()] if self.calibration else []
        return hashlib.sha256(repr((self.checkpoint.first_fingerprint, 1, tables)).encode()).hexdigest()[:16]

    @cached_property
    def fitted_tables(self) -> dict:
        return {}

    @property
    def general_sampler(self) -> str:
        return self.checkpoint.metadata.sampler or FLOW_SAMPLER

    def noise_salt(self, source: np.ndarray) -> int:
        return 0

    def _clips(self, sampler: str) -> bool:
        return False


def first_sampler_sets(current: SamplerSet) -> list[SamplerSet]:
    """One for each fingerprint that this model can have had: with each calibration of that time, and with none."""
    if current.checkpoint.autoencoder or current.checkpoint.schedule.score_network:  # That version served neither.
        return []
    first = [each for each in current.calibrations if each.format == 1 and each.is_for(current.checkpoint)]
    choices = [*([calibration] for calibration in first), []]
    return [FirstSamplerSet(current.checkpoint, calibrations) for calibrations in choices]
