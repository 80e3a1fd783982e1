"""What the engine's thread asks of a GPU in a step. These are counts, which the simulated device keeps."""

import pytest
import torch

from denoised.model import checkpoints
from denoised.model.loading import pipeline_for
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling import fitted
from denoised.model.sampling.planes import PlanePool
from denoised.model.sampling.row import Recipe, begin
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.spectrum import BandMix, spectrum_of
from denoised.model.sampling.step import step
from tests.pictures import file_of, quarters
from tests.simulated_cuda import simulate
from tests.test_scheduler import engine_with

GPU = torch.device("cuda", 0)
ROWS, MOST_LAUNCHES = 128, 30


@pytest.fixture
def thread():
    """The simulator's record of this one."""
    spectrum_of.cache_clear()
    with simulate() as simulator:
        yield simulator.thread
    spectrum_of.cache_clear()


def table_of(model, sampler, steps):
    if sampler != "fitted":
        return SamplerSet(model).table(sampler, steps)
    spectrum = spectrum_of(model.shape, GPU)
    mixes = [
        BandMix(spectrum, torch.rand(terms + 1, spectrum.bands), torch.rand(3, 3, 3)) for terms in range(steps + 1)
    ]
    return fitted.fitted_table(model, list(range(800, 0, -100))[:steps], mixes)


@pytest.mark.parametrize(
    ("sampler", "steps", "guidance"),
    [("fitted", 4, 1), ("fitted", 8, 1), ("unipc", 15, 1), ("dpmpp-sde", 25, 1), ("dpmpp-sde", 25, 3), ("ddpm", 25, 3)],
)
def test_rows_at_mixed_steps_take_few_launches_and_no_wait(thread, tiny, sampler, steps, guidance):
    model, pool = checkpoints.load(str(tiny)), PlanePool((3, 8, 8), GPU)
    recipe, rows = Recipe(table_of(model, sampler, steps), guidance=guidance), []

    def no_network(x, *_):
        return x

    for first in range(0, steps * ROWS, ROWS):
        rows = step(no_network, rows) if rows else []
        rows += begin(recipe, range(first, first + ROWS // steps + 1), pool)
    rows = rows[:ROWS]
    assert len(rows) == ROWS and len({row.step for row in rows}) > steps * 0.8
    step(no_network, rows)  # The pool grows to its size.
    thread.launches.clear(), thread.waits.clear()
    step(no_network, rows)
    assert 10 < len(thread.launches) <= MOST_LAUNCHES, thread.launches
    assert thread.waits == []


def test_the_engine_never_lets_the_device_run_dry_while_images_begin_step_and_end(thread, tiny):
    pipeline = pipeline_for(ModelRunner(checkpoints.load(str(tiny)), GPU))
    edit = {"strength": 0.5, "steps": 6, "n": 40, "scratch": {"source": file_of(quarters(8))}}
    engine, *tasks = engine_with(pipeline, {"n": 60, "steps": 3, "sampler": "dpmpp-sde"}, edit)
    engine.turn()  # It encodes the edit's picture.
    thread.waits.clear()
    while any(task.images_left for task in tasks):
        engine.turn()
    assert thread.waits == [] and 0 < sum(len(task.decoded) for task in tasks) < 100
    while engine.scheduler.tasks:
        engine.turn()
    assert [len(task.decoded) for task in tasks] == [60, 40]


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x.cpu(),
        lambda x: float(x[0]),
        lambda x: x[[0, 1]],
        lambda x: torch.ones(3).to(GPU, non_blocking=True),
        lambda x: torch.ones(3).pin_memory().to(GPU),
    ],
)
def test_the_simulator_notices_a_wait(thread, waiting):
    x = torch.ones(3).pin_memory().to(GPU, non_blocking=True)
    assert (len(thread.launches), thread.waits) == (1, [])
    waiting(x)
    assert thread.waits
