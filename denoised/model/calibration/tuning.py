"""Tune a few-step table by gradient, end to end, against the model's own many-step pictures. It needs no data."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from denoised.errors import UserError
from denoised.files import replacing
from denoised.jobs.request import evaluations_per_step
from denoised.model.calibration.checking import teacher_table
from denoised.model.calibration.equal_shares import EqualShares
from denoised.model.calibration.loss import picture_loss
from denoised.model.calibration.student import Student
from denoised.model.calibration.student_network import StudentNetwork
from denoised.model.pipeline import Pipeline
from denoised.model.runtime import compiler
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling.fitted import Numbers
from denoised.model.sampling.planes import gather
from denoised.model.sampling.row import states_of
from denoised.model.sampling.table import Table

SEEDS = range(3_100_000_000, 4_000_000_000)  # Above those that tables are fitted and checked on.
BATCHES_AT_ONCE = 8
COST_WITH_GRADIENT = 4  # Of an evaluation, in those without.
WARM_UP_STEPS = 20
COLUMN_RATE = 1.5
TEACHER_STEPS = 20  # Of UniPC. A fitted table would be cheaper, but would teach its own faint grain.
WHITENING_PICTURES = 32
SAVE_SECONDS = 30
COMPILE_FROM_MINUTES = 5


class Budget(NamedTuple):
    seconds: float
    compiles: bool  # The network and its gradient, which takes minutes more.

    @classmethod
    def of(cls, minutes: float, runner: ModelRunner) -> Budget:
        is_worth_it = minutes >= COMPILE_FROM_MINUTES and runner.form == "compiled" and runner.device.type == "cpu"
        return cls(60 * minutes, is_worth_it and compiler.can_compile_in_process(runner.device))


class Tuner:
    def __init__(self, pipeline: Pipeline, start: Numbers, network: StudentNetwork) -> None:
        """The pipeline's U-Net must have had its norms modulated."""
        teacher = teacher_table(pipeline.checkpoint.schedule, max(TEACHER_STEPS, 4 * len(start.timesteps)))
        self._served, self._teacher = pipeline, pipeline.recipe(teacher)
        self._network = network
        self._differentiable = replace(pipeline, denoiser=network)
        table = start.table(pipeline.checkpoint)
        self._student = Student(pipeline.checkpoint, table, _terms(pipeline, table))
        mixes = [*self._student.gains, *self._student.offsets]
        self._rates = {
            torch.optim.Adam(mixes, betas=(0.9, 0.99), eps=1e-12): 1,
            EqualShares(self._student.columns): COLUMN_RATE,
        }
        # Tuning a tuned table further sees other seeds.
        self._next_seed, self._steps, self._seconds = SEEDS[int(start.id, 16) % (len(SEEDS) // 2)], 0, 0.0
        self._lessons = self._draw_lessons()

    def tune(self, seconds: float, state_file: Path) -> Iterator[float]:
        """Goes on from `state_file`, if there is one, until it has had `seconds` in all. Yields how many it has had."""
        if state_file.exists():
            self._restore(state_file)
        saved_at = self._seconds
        self._step(self._seconds / seconds)  # It may compile, which does not count.
        while self._seconds < seconds:
            began = monotonic()
            self._step(self._seconds / seconds)
            self._seconds += monotonic() - began
            if self._seconds - saved_at > SAVE_SECONDS or self._seconds >= seconds:
                self._save(state_file)
                saved_at = self._seconds
            yield self._seconds

    def numbers(self) -> Numbers:
        return Numbers.of(self._student.table())

    def _step(self, share_done: float) -> None:
        seeds, targets = next(self._lessons)
        with torch.enable_grad():
            pipeline = self._differentiable
            recipe = pipeline.recipe(self._student.table(), self._network.guidance)
            *_, rows = pipeline.trajectory(pipeline.begin(recipe, seeds))
            self._student.zero_grad()
            loss = picture_loss(states_of(rows), targets)
            loss.backward()
        if not (loss + self._student.columns.grad.sum()).isfinite():  # type: ignore[union-attr]
            raise UserError("the network gave NaN or infinity while its table was tuned; try DENOISED_PRECISION=fp32")
        self._steps += 1
        pace = min(self._steps / WARM_UP_STEPS, 1) * max(1 - share_done, 0)
        for optimiser, rate in self._rates.items():
            optimiser.param_groups[0]["lr"] = rate * pace
            optimiser.step()
        self._network.learn(pace)

    @torch.no_grad()
    def _draw_lessons(self) -> Iterator[tuple[list[int], Tensor]]:
        """Batches of seeds and the teacher's pictures. A slow teacher's are repeated, to take half the time."""
        teacher = self._teacher
        drawing = len(teacher.table) * evaluations_per_step(teacher.guidance)
        learning = len(self._student.columns) * evaluations_per_step(self._network.guidance) * COST_WITH_GRADIENT
        while True:
            seeds = range(self._next_seed, self._next_seed + BATCHES_AT_ONCE * self._network.batch)
            pictures, self._next_seed = torch.cat(list(self._served.denoise(teacher, seeds))), seeds.stop
            random = np.random.default_rng(seeds.start)
            for _ in range(math.ceil(drawing / learning)):
                for batch in np.split(random.permutation(len(seeds)), BATCHES_AT_ONCE):
                    yield [seeds[index] for index in batch], torch.stack([pictures[index] for index in batch])

    def _save(self, path: Path) -> None:
        position = self._next_seed, self._steps, self._seconds
        state = self._student.state_dict(), [each.state_dict() for each in self._rates], self._network.state(), position
        with replacing(path) as draft:
            torch.save(state, draft)

    def _restore(self, path: Path) -> None:
        student, optimisers, network, position = torch.load(path, map_location="cpu")
        self._next_seed, self._steps, self._seconds = position
        self._network.restore(network)
        self._student.load_state_dict(student)
        for optimiser, state in zip(self._rates, optimisers, strict=True):
            optimiser.load_state_dict(state)


@torch.no_grad()
def _terms(pipeline: Pipeline, table: Table) -> Tensor:
    *_, rows = pipeline.trajectory(pipeline.begin(pipeline.recipe(table), SEEDS[:WHITENING_PICTURES]))
    return gather([term for row in rows for term in row.history]).unflatten(0, (len(rows), -1))
