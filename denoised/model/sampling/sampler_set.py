"""Every way in which one model can be sampled."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from denoised.jobs.card import StepRange
from denoised.jobs.request import FITTED
from denoised.model.checkpoints import Checkpoint
from denoised.model.sampling.fitted import Calibration, Fit
from denoised.model.sampling.samplers import FLOW_SAMPLER, SAFE_SAMPLER, SAMPLERS, follows_flow, general_table
from denoised.model.sampling.table import NO_STEPS, Table, clipped, resampled

# Raise this with any change to a general sampler's table, so that no accepted job is drawn by the new one.
TABLES_VERSION = 2


class GuidedFit(NamedTuple):
    """A fit, and the guidance that it holds for."""

    fit: Fit
    guidance: float


class SamplerSet:
    """`calibrations` come latest first. Without `flow_is_safe`, no sampler that follows the flow is a default."""

    def __init__(
        self, checkpoint: Checkpoint, calibrations: Sequence[Calibration] = (), flow_is_safe: bool = True
    ) -> None:
        self.checkpoint, self.flow_is_safe = checkpoint, flow_is_safe
        self.calibrations = calibrations
        self.calibration = calibrations[0] if calibrations else None
        self.table = lru_cache(maxsize=256)(self._build_table)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the model and the general samplers. Each fitted table has an id of its own."""
        return hashlib.sha256(repr((self.checkpoint.fingerprint, TABLES_VERSION)).encode()).hexdigest()[:16]

    @cached_property
    def fitted_tables(self) -> dict[str, GuidedFit]:
        """By id, the latest first: all that beat the general solver, replaced ones included."""
        tables: dict[str, GuidedFit] = {}
        for calibration in self.calibrations:
            for fit in calibration.fits.values():
                if fit.wins:
                    tables.setdefault(fit.id, GuidedFit(fit, calibration.guidance))
        return tables

    @cached_property
    def step_ranges(self) -> dict[str, StepRange]:
        ranges = {name: sampler.step_range(self.checkpoint.schedule) for name, sampler in SAMPLERS.items()}
        steps = self.checkpoint.metadata.steps
        for allowed in ranges.values():
            if steps and allowed.min <= steps <= allowed.max:
                allowed.default = steps
        if self.calibration and (counts := self.fitted_steps):
            default = self.calibration.default_steps or max(counts)
            ranges[FITTED] = StepRange(min=min(counts), default=default, max=max(counts))
        return ranges

    @property
    def fitted_steps(self) -> list[int]:
        """The step counts at which the latest calibration beat the general solver."""
        return [steps for steps, fit in self.calibration.fits.items() if fit.wins] if self.calibration else []

    @property
    def default_sampler(self) -> str:
        metadata = self.checkpoint.metadata
        same_guidance = self.calibration and self.calibration.guidance == metadata.guidance
        is_open = not (metadata.sampler or metadata.steps)
        return FITTED if self._follows_flow_well and same_guidance and is_open else self.general_sampler

    @property
    def general_sampler(self) -> str:
        """The default for requests that no fitted table serves."""
        metadata = self.checkpoint.metadata
        return metadata.sampler or (
            FLOW_SAMPLER if self._follows_flow_well and not metadata.distilled else SAFE_SAMPLER
        )

    @property
    def _follows_flow_well(self) -> bool:
        return bool(self.flow_is_safe and self.calibration and self.calibration.default_steps)

    def noise_salt(self, source: np.ndarray) -> int:
        """Mixed into an edit's seeds. The noise that drew a picture, added to it again, only makes it harsher."""
        return int.from_bytes(hashlib.sha256(source.tobytes()).digest()[:4])

    def _clips(self, sampler: str) -> bool:
        """Reading x₀ from ε multiplies the network's error by σ, which can carry a whole picture out of range."""
        return self.checkpoint.schedule.prediction_type == "epsilon" and not follows_flow(sampler)

    def _build_table(
        self,
        sampler: str,
        steps: int,
        eta: float = 0.0,
        strength: float | None = None,
        visits: int = 1,
        guided: bool = False,
        fitted_id: str | None = None,
    ) -> Table:
        """`steps` noise levels, each evaluated `visits` times; an edit starts at `strength` of the way up."""
        schedule = self.checkpoint.schedule
        if sampler == FITTED:
            latest = self.calibration.fits if self.calibration else {}
            fit = self.fitted_tables[fitted_id].fit if fitted_id else latest[steps]
            return fit.table(self.checkpoint)
        if steps == 0:
            return NO_STEPS
        start = None if strength is None else strength * schedule.last
        table = general_table(schedule, sampler, steps, eta, start, is_latent=self.checkpoint.autoencoder is not None)
        table = resampled(schedule, table, visits) if visits > 1 else table
        # Guidance takes x₀ far out of range, where diffusers' mix of clipped x₀ and unclipped ε runs away.
        if self._clips(sampler) or (guided and SAMPLERS[sampler].clips_x0_alone):
            return clipped(table, schedule.clip)
        return table
