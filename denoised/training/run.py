"""A training run from start, or from where it stopped, to its end."""

import logging
import math
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from pydantic import ValidationError
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from denoised.data import dataset as datasets
from denoised.data.dataset import Dataset
from denoised.errors import UserError, describe
from denoised.files import discard_drafts, locked
from denoised.model import checkpoints
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.runtime import compiler
from denoised.settings import Settings
from denoised.training import processes
from denoised.training.batch import settle_batch
from denoised.training.compile_check import compiles_correctly
from denoised.training.plan import Flags, Plan, make_plan
from denoised.training.run_folder import RunFolder
from denoised.training.trainer import Trainer

log = logging.getLogger(__name__)

DEFAULT_STEPS = 20_000
SAVE_SECONDS = 120


def train(data: Path, out: Path, flags: Flags, steps: int | None, minutes: float | None, settings: Settings) -> bool:
    """Returns whether the run reached its end, which is whichever of `steps` and `minutes` comes first."""
    began, device = time.monotonic(), processes.own_device(settings.device)
    no_room = f"{device} is out of memory; free some, or begin a run with a lower --batch, --size or --width"
    folder = RunFolder(out)
    with explain_out_of_memory(no_room), processes.joined(device), ExitStack() as resources:
        if processes.leads():
            folder.read_plan()  # Refuse a foreign folder before putting even a lock in it.
            resources.enter_context(locked(out, "another `denoised train` is writing to it"))
            discard_drafts(out)
        # The trainer gets no name here, so that it is gone before the processes part.
        return _run(_prepare(data, folder, flags, device, settings.compile), folder, began, steps, minutes)


def _run(trainer: Trainer, folder: RunFolder, began: float, steps: int | None, minutes: float | None) -> bool:
    earlier = folder.restore(trainer) if folder.has_state else 0.0
    if len(set(processes.from_each(len(trainer.losses)))) > 1:
        raise UserError(f"the hosts' copies of {folder.path} are at different steps; share one folder")
    last_step = steps or (math.inf if minutes else DEFAULT_STEPS)
    seconds = 60 * minutes if minutes else math.inf
    if len(trainer.losses) >= last_step or earlier >= seconds:
        log.info("already at step %d; raise --steps or --minutes to go on", len(trainer.losses))
    elif trainer.losses:
        log.info("resuming at step %d", len(trainer.losses))
    finished = _loop(trainer, folder, began - earlier, last_step, seconds)
    if finished:
        log.info("trained for %d steps; serve it with: denoised serve --model %s", len(trainer.losses), folder.path)
    else:
        log.info("saved at step %d; the same command resumes", len(trainer.losses))
    return finished


def _prepare(data: Path, folder: RunFolder, flags: Flags, device: torch.device, may_compile: bool) -> Trainer:
    plan = folder.read_plan() if folder.has_state else None  # A run that saved nothing binds no later one.
    if len(set(processes.from_each(plan is None))) > 1:
        raise UserError(f"to resume on several hosts, each needs {folder.path}; share it or copy it")
    if plan:
        plan.check_against(flags)
        flags = plan.flags
    can_compile = all(processes.from_each(may_compile and compiler.can_compile_in_process(device)))
    base = checkpoints.load(flags.init) if flags.init and not plan else None
    if base and (base.autoencoder or base.schedule.score_network):
        raise UserError(f"--init {flags.init}: training a latent or NCSN++ model is not implemented")
    shape = plan.architecture.image_shape if plan else base.shape if base else None
    dataset = _read_data(data, flags, shape, device, all_profiles=not plan or plan.format > 1)
    try:
        plan = plan or make_plan(flags, dataset, device, base, can_compile)
    except ValidationError as error:
        raise UserError(f"the model cannot take this size: {describe(error)}") from error
    plan = Plan.model_validate_json(processes.from_each(plan.model_dump_json())[0])  # Each has drawn its own seed.
    if dataset.digest != plan.data_digest:
        raise UserError(
            f"{data} is not the data that this run began with; choose another --out, with --init {folder.path}"
        )
    plan = settle_batch(plan, device, may_lower=flags.batch is None)
    if plan.compiled and can_compile and device.type == "cuda":
        own_batch = plan.flags.batch // processes.count()
        is_correct = compiles_correctly(plan.architecture, own_batch, device, plan.uses_bf16(device))
        can_compile = all(processes.from_each(is_correct))
    if not folder.has_state:
        plan = plan.model_copy(update={"compiled": plan.compiled and can_compile})
    if processes.leads():
        folder.write_plan(plan)
    if plan.compiled and not can_compile:
        log.warning("this run began compiled and goes on uncompiled, so its last bits will differ from an unbroken one")
    if plan.flags.precision == "bf16" and not plan.uses_bf16(device):
        log.warning("%s has no bf16 arithmetic, so this run goes on in fp32", device)
    trainer = Trainer(plan, dataset, device, base, plan.compiled and can_compile)
    _announce(trainer)
    return trainer


def _read_data(
    data: Path, flags: Flags, shape: tuple[int, int, int] | None, device: torch.device, all_profiles: bool
) -> Dataset:
    """`shape` is that of the model being resumed or fine-tuned."""
    if shape and flags.channels not in (None, shape[0]):
        raise UserError(f"--channels {flags.channels} cannot be given with --init, whose model has {shape[0]}")
    with datasets.opened(data, classes=flags.classes is not False, all_profiles=all_profiles) as source:
        size = (shape[2], shape[1]) if shape else datasets.natural_size(source, 128 if device.type == "cuda" else 64)
        size = (flags.size, flags.size) if flags.size else size
        channels = shape[0] if shape else flags.channels or source.channels
        log.info("data: %d pictures in %s", source.count, source.description)
        if any(width * size[1] != height * size[0] for width, height in source.sizes):
            log.info("pictures of another shape than %d×%d are cropped about their centre", *size)
        if channels == 1 < source.channels:
            log.info("colour pictures are made grey")
        return datasets.prepare(source, size, channels)


def _announce(trainer: Trainer) -> None:
    plan, parameters = trainer.plan, sum(parameter.numel() for parameter in trainer.unet.parameters())
    log.info("size: {2}×{1}, channels: {0}".format(*plan.architecture.image_shape))
    if plan.metadata.value_range:
        log.info("values: %g is black and %g is white", *plan.metadata.value_range)
    log.info("classes: %.300s", ", ".join(map(repr, plan.metadata.classes or ())) or "none")
    log.info(
        "U-Net: widths %s, %s parameters, on %s",
        plan.architecture.block_out_channels,
        f"{parameters:,}",
        trainer.device,
    )
    choices = [*plan.flags, ("compiled", plan.compiled)]
    log.info("choices: %s", ", ".join(f"{name} {value}" for name, value in choices if value is not None))


def _loop(trainer: Trainer, folder: RunFolder, began: float, last_step: float, seconds: float) -> bool:
    interruptions: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: interruptions.append(number))
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    saved_at = time.monotonic()
    with Progress(*columns, transient=True, disable=not processes.leads()) as bar:
        task = bar.add_task("starting", total=1)
        while True:
            elapsed, step = time.monotonic() - began, len(trainer.losses)
            share = max(step / last_step, elapsed / seconds if step else 0)
            # All processes must stop at the same step.
            finished, interrupted = processes.any_of(share >= 1, bool(interruptions), device=trainer.device)
            if step and processes.leads() and (finished or interrupted or time.monotonic() - saved_at > SAVE_SECONDS):
                folder.save(trainer, elapsed)
                saved_at = time.monotonic()
                log.info("step %d, loss %.4f: saved", step, _recent_loss(trainer))
            if finished or interrupted:
                return finished
            trainer.step()
            bar.update(task, completed=share, description=f"step {step + 1}, loss {_recent_loss(trainer):.4f}")


def _recent_loss(trainer: Trainer) -> float:
    return sum(recent := trainer.losses[-100:]) / len(recent)
