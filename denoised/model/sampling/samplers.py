"""The general samplers by name. Requests, cards and commands all take their names from `SAMPLERS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from denoised.errors import UserError
from denoised.jobs.card import StepRange
from denoised.jobs.request import FITTED
from denoised.model.diffusion.schedule import Floats, NoiseLevel, Schedule
from denoised.model.sampling import solvers
from denoised.model.sampling import timesteps as grids
from denoised.model.sampling.table import Table

SAFE_SAMPLER = "dpmpp-sde"  # The default until calibration shows that the flow can be followed.
FLOW_SAMPLER = "unipc"  # The best general one on the flow, which fitted tables are measured against.
FEWEST_SMALL_STEPS, MOST_SMALL_STEPS = 100, 1000

Solver = Callable[[Schedule, Floats], Table]


@dataclass(frozen=True)
class TableRequest:
    """What a sampler is asked to make a table for."""

    schedule: Schedule
    steps: int
    eta: float = 0.0
    edit_start: float | None = None  # The timestep that an edit starts from.
    is_latent: bool = False  # Then `ddim` keeps the checkpoint's own spacing at any count, as its pipeline does.

    @property
    def start(self) -> float:
        top = grids.top(self.schedule, self.steps)
        return top if self.edit_start is None else min(self.edit_start, top)

    @property
    def timesteps_of_diffusers(self) -> Floats | None:
        return grids.as_diffusers(self.schedule, self.steps) if self.edit_start is None else None

    def timesteps_by(self, spacing: str) -> Floats | None:
        return grids.by_spacing(self.schedule, self.steps, spacing) if self.edit_start is None else None


@dataclass(frozen=True)
class Sampler:
    table: Callable[[TableRequest], Table]
    default_steps: int | None  # None is the whole chain.
    follows_flow: bool = False  # It adds no noise after the first.
    needs_trained_model: bool = False  # It adds noise, and still leaves grain with a briefly trained one.
    needs_small_steps: bool = False  # In few steps, it adds noise faster than it can take it out.
    clips_x0_alone: bool = False  # As in diffusers, it follows `clip_sample` for x₀ but not for ε.

    def step_range(self, schedule: Schedule) -> StepRange:
        chain = schedule.num_train_timesteps
        default = self.default_steps or chain
        if self.needs_small_steps:
            return StepRange(min=FEWEST_SMALL_STEPS, default=default, max=max(chain, MOST_SMALL_STEPS))
        return StepRange(min=1, default=min(default, chain), max=chain)


def _ddpm(wanted: TableRequest) -> Table:
    schedule, timesteps = wanted.schedule, wanted.timesteps_of_diffusers
    if timesteps is None or wanted.steps < schedule.num_train_timesteps:
        timesteps = grids.uniform(schedule, wanted.steps, wanted.start)
    return solvers.ddpm(schedule, timesteps)


def _ddim(wanted: TableRequest) -> Table:
    schedule, timesteps = wanted.schedule, wanted.timesteps_of_diffusers
    if (
        timesteps is None
        and wanted.is_latent
        and (spaced := wanted.timesteps_by(schedule.timestep_spacing)) is not None
    ):
        timesteps = spaced.round()
    if timesteps is None:
        return solvers.ddim(schedule, grids.uniform(schedule, wanted.steps, wanted.start), wanted.eta)
    # diffusers lands each step one stride down, whichever timestep it evaluates next.
    landings = timesteps - schedule.num_train_timesteps // wanted.steps
    final = 0.0 if schedule.set_alpha_to_one else schedule.sigma(0)
    then = NoiseLevel(np.where(landings < 0, final, schedule.sigma(landings)))
    return solvers.ddim(schedule, timesteps, wanted.eta, then)


def _euler(wanted: TableRequest, eta: float) -> Table:
    schedule = wanted.schedule
    spacing = schedule.timestep_spacing if schedule.names_spacing else "linspace"
    timesteps = wanted.timesteps_by(spacing)
    if timesteps is None:
        return solvers.euler(schedule, grids.uniform(schedule, wanted.steps, wanted.start), eta)
    table = solvers.euler(schedule, timesteps, eta)
    # Under these spacings diffusers starts from noise alone, with no room left for a picture's variance.
    is_noise_alone = spacing != "leading"
    return replace(table, start_scale=float(schedule.level(timesteps[0]).s)) if is_noise_alone else table


def _on_karras_levels(solver: Solver) -> Callable[[TableRequest], Table]:
    def table(wanted: TableRequest) -> Table:
        return solver(wanted.schedule, grids.karras(wanted.schedule, wanted.steps, wanted.start))

    return table


def _on_geometric_levels(solver: Solver, with_corrector: bool = False) -> Callable[[TableRequest], Table]:
    """A corrector evaluates each level but the first twice."""

    def table(wanted: TableRequest) -> Table:
        schedule, steps = wanted.schedule, wanted.steps
        timesteps = grids.geometric(schedule, steps // 2 + 1 if with_corrector else steps, wanted.start)
        if with_corrector:
            timesteps = np.repeat(timesteps, 2)[1 : steps + 1]
        return solver(schedule, timesteps if schedule.continuous else timesteps.round())

    return table


SAMPLERS = {
    "ddpm": Sampler(_ddpm, default_steps=None, clips_x0_alone=True),
    "ddim": Sampler(_ddim, default_steps=50, follows_flow=True, clips_x0_alone=True),
    "euler": Sampler(partial(_euler, eta=0.0), default_steps=30, follows_flow=True),
    "euler-a": Sampler(partial(_euler, eta=1.0), default_steps=30, needs_trained_model=True),
    "dpmpp": Sampler(_on_karras_levels(solvers.dpmpp), default_steps=20, follows_flow=True),
    "dpmpp-sde": Sampler(_on_karras_levels(partial(solvers.dpmpp, eta=1.0)), default_steps=25),
    "unipc": Sampler(_on_karras_levels(solvers.unipc), default_steps=15, follows_flow=True),
    "langevin": Sampler(_on_geometric_levels(solvers.langevin), default_steps=300, needs_small_steps=True),
    "sde": Sampler(_on_geometric_levels(solvers.sde), default_steps=300, needs_small_steps=True),
    "pc": Sampler(_on_geometric_levels(solvers.pc, with_corrector=True), default_steps=300, needs_small_steps=True),
}


def check_name(name: str | None, where: str, allow_fitted: bool) -> None:
    """For what can be refused before a model is compiled."""
    names = [*SAMPLERS, FITTED] if allow_fitted else list(SAMPLERS)
    if name is not None and name not in names:
        raise UserError(f"{where}: sampler={name!r:.80} must be one of {', '.join(names)}")


def follows_flow(name: str) -> bool:
    return name == FITTED or SAMPLERS[name].follows_flow


def needs_trained_model(name: str) -> bool:
    return follows_flow(name) or SAMPLERS[name].needs_trained_model


def general_table(
    schedule: Schedule, name: str, steps: int, eta: float = 0.0, start: float | None = None, is_latent: bool = False
) -> Table:
    """The named sampler's table of exactly `steps` evaluations, from the top or from timestep `start`."""
    return SAMPLERS[name].table(TableRequest(schedule, steps, eta, start, is_latent))
