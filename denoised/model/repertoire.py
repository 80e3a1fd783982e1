"""Every way in which one model can be sampled."""

import hashlib
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import torch

from denoised.model import calibration
from denoised.model.checkpoint import Checkpoint
from denoised.model.samplers import GeneralSampler, general_table
from denoised.model.schedule import Schedule
from denoised.model.table import Table, resampled, without_epsilon

# Raise this with any change to a general sampler's table, so that no accepted job is drawn by the new one.
TABLES_VERSION = 1


class Steps(NamedTuple):
    fewest: int
    default: int
    most: int


def general_samplers(schedule: Schedule) -> dict[str, Steps]:
    chain = schedule.num_train_timesteps
    solvers = {"ddpm": chain, "ddim": 50, "dpmpp": 20, "dpmpp-sde": 25, "unipc": 15}
    # With few steps, noise is added faster than these can take it out.
    diffusions = dict.fromkeys(("langevin", "sde", "pc"), Steps(100, 300, max(chain, 1000)))
    return {name: Steps(1, min(steps, chain), chain) for name, steps in solvers.items()} | diffusions


class Repertoire:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.calibration = calibration.find(checkpoint)
        self.table = lru_cache(maxsize=256)(self._build_table)

    @cached_property
    def fingerprint(self) -> str:
        """Covers weights, schedule and tables."""
        fits = self.calibration.fits if self.calibration else {}
        tables = [(fit.timesteps, [(mix.gains, mix.offset) for mix in fit.mixes]) for fit in fits.values()]
        return hashlib.sha256(repr((self.checkpoint.fingerprint, TABLES_VERSION, tables)).encode()).hexdigest()[:16]

    @property
    def default_sampler(self) -> GeneralSampler | Literal["fitted"]:
        fitted_will_do = self.calibration and self.calibration.default_steps and not self.checkpoint.notes.sampler
        return "fitted" if fitted_will_do else self.checkpoint.notes.general_sampler

    @property
    def fitted_steps(self) -> list[int]:
        """The step counts at which a fitted table beat the general solver."""
        return [steps for steps, fit in self.calibration.fits.items() if fit.wins] if self.calibration else []

    def _build_table(
        self,
        sampler: str,
        steps: int,
        eta: float = 0.0,
        strength: float | None = None,
        visits: int = 1,
        guided: bool = False,
    ) -> Table:
        """`steps` levels, each evaluated `visits` times; an edit starts at `strength` of the way up."""
        schedule = self.checkpoint.schedule
        if sampler == "fitted" and self.calibration:
            return self.calibration.fits[steps].table(self.checkpoint, self.device)
        start = None if strength is None else strength * schedule.last
        table = general_table(schedule, sampler, steps, eta, start)
        table = resampled(schedule, table, visits) if visits > 1 else table
        # Guidance takes x₀ far out of range, where diffusers' mix of clipped x₀ and unclipped ε runs away.
        return without_epsilon(table) if guided and sampler in ("ddpm", "ddim") else table
