"""Measure a fitted table against the model's own many-step pictures, on seeds that it was not fitted on."""

from functools import cached_property

import torch
from torch import Tensor

from denoised.model.codec import to_pixels
from denoised.model.diffusion.schedule import Schedule
from denoised.model.pipeline import Pipeline, Progress
from denoised.model.sampling import timesteps as grids
from denoised.model.sampling.fitted import Fit, Numbers
from denoised.model.sampling.quality import Quality, compare
from denoised.model.sampling.samplers import FLOW_SAMPLER, general_table
from denoised.model.sampling.solvers import unipc
from denoised.model.sampling.table import Table

TEACHER_ORDER = 3
TEACHER_STEPS = 40  # UniPC of that order is then within about 50 dB of the converged solution.


def teacher_table(schedule: Schedule, steps: int = TEACHER_STEPS) -> Table:
    steps = min(steps, schedule.num_train_timesteps)
    return unipc(schedule, grids.karras(schedule, steps, grids.top(schedule, steps)), order=TEACHER_ORDER)


class Checker:
    def __init__(self, pipeline: Pipeline, seeds: range, progress: Progress) -> None:
        self._pipeline, self._seeds, self._progress = pipeline, seeds, progress
        self._schedule = pipeline.checkpoint.schedule

    def evaluations(self, step_counts: list[int]) -> int:
        """What `progress` is told in checking a table of each count."""
        return len(self._seeds) * (len(teacher_table(self._schedule)) + 2 * sum(step_counts))

    def check(self, numbers: Numbers, student: Pipeline) -> Fit:
        own = self._draw(student, numbers.table(student.checkpoint))
        general = self._draw(self._pipeline, general_table(self._schedule, FLOW_SAMPLER, len(numbers.timesteps)))
        quality, of_general = (quality_of(pictures, self._reference) for pictures in (own, general))
        return Fit(**dict(numbers) | {"quality": quality, "general": of_general})

    @cached_property
    def _reference(self) -> Tensor:
        return self._draw(self._pipeline, teacher_table(self._schedule))

    def _draw(self, pipeline: Pipeline, table: Table) -> Tensor:
        return torch.cat(list(pipeline.denoise(pipeline.recipe(table), self._seeds, progress=self._progress)))


def quality_of(pictures: Tensor, reference: Tensor) -> Quality:
    return compare(to_pixels(pictures.cpu().numpy()), to_pixels(reference.cpu().numpy()))
