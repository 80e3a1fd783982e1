"""The checks that run a model as a worker would."""

import resource
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from denoised.doctor.finding import Finding
from denoised.model.cards import card_of
from denoised.model.checkpoints import Checkpoint
from denoised.model.loading import pipeline_for, runner_for
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.pipeline import Pipeline
from denoised.model.runtime.runner import ModelRunner
from denoised.model.runtime.tiles import same_bits
from denoised.model.sampling.samplers import SAFE_SAMPLER
from denoised.model.transfers import Fence
from denoised.settings import Settings

TIMING_SECONDS = 3
COMPARED_STEPS = 2


def try_model(checkpoint: Checkpoint, device: torch.device, settings: Settings) -> Iterator[Finding]:
    with explain_out_of_memory(f"{device} ran out of memory in a full batch; stop what else uses it"):
        runner = runner_for(checkpoint, device, settings)
        yield _form(runner)
        pipeline = pipeline_for(runner)
        yield _same_bytes(pipeline)
        yield _samplers(pipeline)
        yield _speed(pipeline)
    yield _peak_memory(device)


def _form(runner: ModelRunner) -> Finding:
    text = f"{runner.form} {runner.precision} on {runner.device}, {runner.distance:.2%} from fp32"
    if not runner.rejected:
        return Finding("Network", text)
    remedy = "report this; DENOISED_PRECISION=fp32 or DENOISED_COMPILE=false may avoid it"
    return Finding("Network", f"{text}, and not using {'; '.join(runner.rejected)}; {remedy}", is_fault=True)


def _same_bytes(pipeline: Pipeline) -> Finding:
    recipe = pipeline.recipe(pipeline.samplers.table(SAFE_SAMPLER, COMPARED_STEPS), guidance=1)

    def draw(seeds: Sequence[int]) -> Tensor:
        return torch.cat(list(pipeline.denoise(recipe, seeds)))

    seeds = range(pipeline.batch + 1)  # The last row is alone in its batch.
    expected = draw(seeds)
    if not expected.isfinite().all():
        return Finding("Same bytes", "the network gives NaN or infinity; set DENOISED_PRECISION=fp32", is_fault=True)
    sizes = sorted({1, len(seeds) // 2, len(seeds)})
    if all(same_bits(draw(seeds[::-1][:size]), expected.flip(0)[:size]) for size in sizes):
        return Finding("Same bytes", f"in batches of {', '.join(map(str, sizes))}, and in reverse order")
    remedy = "report this, and try DENOISED_PRECISION=fp32"
    return Finding("Same bytes", f"a seed's picture depends on its batch; {remedy}", is_fault=True)


def _samplers(pipeline: Pipeline) -> Finding:
    if unsafe := card_of("", pipeline.samplers).unsafe_samplers:
        return Finding(
            "Samplers", f"the model seems briefly trained; {', '.join(unsafe)} give noise and are not offered"
        )
    return Finding("Samplers", "all are offered")


def _speed(pipeline: Pipeline) -> Finding:
    """From the time of whole batches' steps, since one picture of a large model can outlast the check."""
    sampler = pipeline.samplers.default_sampler
    table = pipeline.samplers.table(sampler, pipeline.samplers.step_ranges[sampler].default)
    fresh = pipeline.begin(pipeline.recipe(table), range(pipeline.batch))
    rows, steps, began = fresh, 0, time.perf_counter()
    while time.perf_counter() - began < TIMING_SECONDS:
        rows, steps = pipeline.step_all(fresh if rows[0].done else rows), steps + 1
        Fence(pipeline.device).wait()
    rate = len(rows) * steps / len(table) / (time.perf_counter() - began)
    return Finding("Speed", f"{rate:.3g} images a second with {sampler} in {len(table)} steps")


def _peak_memory(device: torch.device) -> Finding:
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB on the host"
    if device.type == "cuda":
        text += f", {torch.cuda.max_memory_allocated(device) / 1e6:,.0f} MB on {device}"
    return Finding("Peak memory", text)
