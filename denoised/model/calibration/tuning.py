"""Tune a few-step table by gradient, end to end, against the model's own many-step pictures. It needs no data."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch
import torch.nn.functional as F
from torch import Tensor

from denoised.errors import UserError
from denoised.files import replacing
from denoised.model.calibration.checking import teacher_table
from denoised.model.calibration.student import Student
from denoised.model.networks.denoiser import Condition, Denoiser, columns_of
from denoised.model.networks.fusion import fused
from denoised.model.pipeline import Pipeline
from denoised.model.runtime import compiler, devices
from denoised.model.sampling.fitted import Numbers
from denoised.model.sampling.planes import gather
from denoised.model.sampling.row import states_of
from denoised.model.sampling.table import Table

SEEDS = range(3_100_000_000, 4_000_000_000)  # Above those that tables are fitted and checked on.
LEAST_BATCH, MOST_BATCH = 4, 16
USES_OF_A_PICTURE, STEPS_OF_PICTURES_KEPT = 4, 64  # The teacher would otherwise take most of the time.
WARM_UP_STEPS = 20
TEACHER_FIDELITY, TEACHER_STEPS = (
    40,
    20,
)  # A fitted table that is this good teaches; failing that, UniPC in so many steps.
WHITENING_PICTURES = 32
SAVE_SECONDS = 30
PATCH_SIDE, PATCH_WEIGHT = 4, 0.5
LEAST_ERROR = (1 / 127.5) ** 2  # One level of eight bits.


def teacher_for(pipeline: Pipeline, steps: int) -> Table:
    """The cheapest table that is far better than one of so many steps can become."""
    checkpoint, calibration = pipeline.checkpoint, pipeline.samplers.calibration
    if calibration and calibration.guidance == checkpoint.metadata.guidance:
        for count, fit in calibration.fits.items():
            if count >= 2 * steps and fit.quality.fidelity >= TEACHER_FIDELITY:
                return fit.table(checkpoint)
    return teacher_table(checkpoint.schedule, max(TEACHER_STEPS, 4 * steps))


class Tuner:
    def __init__(self, pipeline: Pipeline, start: Numbers, teacher: Table, may_compile: bool) -> None:
        """The pipeline's U-Net must have had its norms modulated."""
        self._served, self._teacher = pipeline, pipeline.recipe(teacher)
        self._differentiable = replace(pipeline, denoiser=_with_gradients(pipeline, may_compile))
        self._batch = min(max(pipeline.batch // 8, LEAST_BATCH), MOST_BATCH)
        table = start.table(pipeline.checkpoint)
        self._student = Student(pipeline.checkpoint, table, _terms(pipeline, table))
        self._optimiser = torch.optim.Adam(self._student.parameters(), betas=(0.9, 0.99), eps=1e-12)
        # Tuning a tuned table further sees other seeds.
        self._next_seed, self._steps, self._seconds = SEEDS[int(start.id, 16) % (len(SEEDS) // 2)], 0, 0.0
        self._lessons: deque[tuple[int, Tensor]] = deque(maxlen=STEPS_OF_PICTURES_KEPT * self._batch)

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
        seeds, targets = self._next_lessons()
        with torch.enable_grad():
            pipeline = self._differentiable
            *_, rows = pipeline.trajectory(pipeline.begin(pipeline.recipe(self._student.table()), seeds))
            self._student.zero_grad()
            loss = _loss(states_of(rows), targets)
            loss.backward()
        if not loss.isfinite():
            raise UserError("the network gave NaN or infinity while its table was tuned; try DENOISED_PRECISION=fp32")
        self._steps += 1
        for group in self._optimiser.param_groups:
            group["lr"] = min(self._steps / WARM_UP_STEPS, 1) * max(1 - share_done, 0)
        self._optimiser.step()

    @torch.no_grad()
    def _next_lessons(self) -> tuple[list[int], Tensor]:
        """Some of the latest seeds that the teacher has drawn, and their pictures."""
        if not self._lessons or self._steps % (2 * USES_OF_A_PICTURE) == 0:
            count = (2 if self._lessons else 8) * self._batch
            seeds = range(self._next_seed, self._next_seed + count)
            self._lessons.extend(zip(seeds, torch.cat(list(self._served.denoise(self._teacher, seeds))), strict=True))
            self._next_seed = seeds.stop
        order = torch.randperm(len(self._lessons), generator=torch.Generator().manual_seed(self._steps))
        chosen = [self._lessons[index] for index in order[: self._batch].tolist()]
        return [seed for seed, _ in chosen], torch.stack([picture for _, picture in chosen])

    def _save(self, path: Path) -> None:
        position = self._next_seed, self._steps, self._seconds
        with replacing(path) as draft:
            torch.save((self._student.state_dict(), self._optimiser.state_dict(), position), draft)

    def _restore(self, path: Path) -> None:
        student, optimiser, (self._next_seed, self._steps, self._seconds) = torch.load(path, map_location="cpu")
        self._student.load_state_dict(student)
        self._optimiser.load_state_dict(optimiser)


def _loss(pictures: Tensor, targets: Tensor) -> Tensor:
    """Logs, as in fidelity. That of each patch's error keeps smooth surfaces free of grain, which fidelity misses."""
    targets = targets.clamp(-1, 1)
    # Past black or white, a pixel that should be just that is right.
    pictures = torch.where(targets.abs() == 1, pictures.clamp(-1, 1), pictures)
    errors = (pictures - targets).square().mean(dim=1, keepdim=True)
    whole, patches = errors.mean(dim=(2, 3)), F.avg_pool2d(errors, PATCH_SIDE, ceil_mode=True)
    return (whole + LEAST_ERROR).log().mean() + PATCH_WEIGHT * (patches + LEAST_ERROR).log().mean()


def _with_gradients(pipeline: Pipeline, may_compile: bool) -> Denoiser:
    """They reach the state and the condition, and not the weights. In fp16 they would underflow."""
    unet, device = pipeline.checkpoint.unet, pipeline.device
    dtype = torch.bfloat16 if devices.float_precision(pipeline.precision, device) == "bf16" else torch.float32
    compiled = may_compile and device.type == "cpu" and compiler.can_compile_in_process(device)
    tuned = fused(unet, dtype, for_compiler=compiled)
    network = torch.compile(tuned, dynamic=False) if compiled else tuned

    def denoise(x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        asked = list(zip(timesteps, conditions, strict=True))
        columns = {pair: columns_of(unet, *pair) for pair in set(asked)}
        return network(x, torch.stack([columns[pair] for pair in asked]))

    return denoise


@torch.no_grad()
def _terms(pipeline: Pipeline, table: Table) -> Tensor:
    *_, rows = pipeline.trajectory(pipeline.begin(pipeline.recipe(table), SEEDS[:WHITENING_PICTURES]))
    return gather([term for row in rows for term in row.history]).unflatten(0, (len(rows), -1))
