"""The scheduler and the engine, with no process or Redis."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.jobs.request import ResolvedRequest
from denoised.model import checkpoints
from denoised.model.latent_codec import LatentCodec
from denoised.model.pipeline import Pipeline
from denoised.pictures import png
from denoised.pictures.encoder import Encoder
from denoised.queue.worker import Claim, ClaimLimits
from denoised.worker.engine import Engine
from denoised.worker.reports import make_draft
from denoised.worker.scheduler import Scheduler, claim_limits
from denoised.worker.task import MALFORMED, Task
from denoised.worker.turns import Turns
from tests.pictures import file_of, quarters


def task(group="a", n=1, scratch=None, weight=1, **fields):
    request = {"model": "m", "fingerprint": "f", "n": n, "seed": 0, "sampler": "ddpm", "steps": 10} | fields
    claim = Claim("id", "execution", group, b"", "0" * n, False, "redis", {})
    return Task(claim, ResolvedRequest(**request), scratch or {}, weight)


def scheduler_of(batch, *tasks):
    """With their conditions encoded."""
    scheduler = Scheduler(batch)
    for each in tasks:
        each.recipe = object()
        scheduler.add(each)
    return scheduler


def test_slots_go_round_the_keys_and_then_round_each_keys_jobs():
    tasks = [task("a", 64), task("a", 64), task("a", 1), task("b", 64)]
    shares = scheduler_of(12, *tasks).to_denoise()
    assert [shares[each] for each in tasks] == [3, 2, 1, 6]


def test_a_guided_image_takes_two_slots_and_runs_even_in_a_batch_of_one():
    guided = task(n=64, guidance=2)
    assert [scheduler_of(batch, guided).to_denoise()[guided] for batch in (1, 7, 8)] == [1, 3, 4]


def test_a_dropped_task_gets_nothing_and_is_forgotten():
    dropped, other = task(n=4), task(n=4)
    scheduler, dropped.dropped = scheduler_of(8, dropped, other), True
    assert scheduler.to_denoise() == {other: 4}
    scheduler.forget_finished()
    assert scheduler.tasks == [other]


def test_encoding_and_decoding_take_a_batch_at_a_time():
    running, large, small, *new = [task(n=8) for _ in range(9)]
    scheduler = scheduler_of(4, running, large, small)
    for each in new:
        scheduler.add(each)
    large.denoised, small.denoised = dict.fromkeys(range(8)), {0: None}
    assert scheduler.to_encode() == new[:4]
    assert scheduler.to_decode() == {large: 3, small: 1}
    assert scheduler.to_denoise().keys() == {running, large, small}


@given(
    st.integers(1, 9),
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9), st.booleans()), min_size=1, max_size=9),
)
def test_no_batch_is_overfull_or_left_empty_and_no_task_starves(batch, shapes):
    tasks = [task(group, n, guidance=2 if guided else None) for group, n, guided in shapes]
    scheduler, served = scheduler_of(batch, *tasks), Counter()
    wanted = sum(each.images_left * each.slots_per_image for each in tasks)
    for _ in range(3 * len(tasks)):
        shares = scheduler.to_denoise()
        used = sum(images * each.slots_per_image for each, images in shares.items())
        assert min(batch - 1, wanted) <= used <= max(batch, 2)
        assert all(images <= each.images_left for each, images in shares.items())
        served += shares
    assert served.keys() == set(tasks)


def test_a_worker_claims_two_batches_shared_among_keys_and_always_a_much_shorter_job():
    assert claim_limits([], 8) == ({}, ClaimLimits(8, 16, 0))
    assert claim_limits([task("a", 64)], 8) == ({"a": ClaimLimits(-56, -48, 160)}, ClaimLimits(4, 8, 0))
    # Once short jobs fill it, the long one no longer lets further ones in.
    known, _ = claim_limits([task("a", 64), *(task("a", 8) for _ in range(2)), task("b", 1)], 16)
    assert known == {"a": ClaimLimits(-72, -64, 20), "b": ClaimLimits(7, 15, 2)}


@pytest.fixture(scope="module")
def pipeline(tiny):
    return Pipeline.untuned(checkpoints.load(str(tiny)), batch=4)


@pytest.fixture
def encoder():
    return Encoder()


def engine_with(pipeline, *requests):
    engine = Engine(pipeline)
    tasks = [task(**{"fingerprint": pipeline.samplers.fingerprint} | request) for request in requests]
    for each in tasks:
        engine.scheduler.add(each)
    return engine, *tasks


def test_the_engine_finishes_a_short_job_among_a_long_one_and_counts_its_work(pipeline):
    engine, long, short = engine_with(pipeline, {"n": 9, "steps": 5}, {"steps": 2})
    assert [engine.turn() for _ in range(2)] == [False, True]
    assert (len(short.decoded), short.work_left, long.work_left) == (1, 0, 45 - 6)
    while engine.scheduler.tasks:
        engine.turn()
    assert ([index for index, _ in long.decoded], engine.totals["evaluations"]) == (list(range(9)), 47)


@pytest.mark.processes
def test_an_edit_with_no_steps_goes_through_in_batches_too(pipeline, encoder):
    engine, edit = engine_with(pipeline, {"n": 9, "strength": 0, "scratch": {"source": file_of(quarters(8))}})
    assert [engine.turn() and len(edit.decoded) for _ in range(3)] == [4, 8, 9]
    assert (png.decode(make_draft(edit, pipeline, encoder, 60).images["8"]) == png.decode(file_of(quarters(8)))).all()


@pytest.mark.processes
def test_a_task_waits_while_its_pictures_are_not_delivered(pipeline, encoder, monkeypatch):
    monkeypatch.setattr("denoised.worker.task.BACKLOG_BYTES", 5 * 8 * 8 * 3)
    engine, held_up, other = engine_with(pipeline, {"n": 40, "steps": 1}, {"steps": 30})
    while engine.scheduler.has_work:
        engine.turn()
    assert (len(held_up.decoded), len(other.decoded)) == (6, 1)
    assert len(make_draft(held_up, pipeline, encoder, 60).images) == 6 and engine.scheduler.has_work


def test_a_small_models_job_waits_for_one_turn_of_a_large_model():
    turns, seconds, order = Turns(), {"large": 2, "small": 0.3}, []
    for waiting in [["large"]] * 5 + [["large", "small"]] * 16:
        order.append(turns.next_of(waiting))
        turns.charge(order[-1], seconds[order[-1]])
    assert order[5:] == (["small"] * 7 + ["large"]) * 2


def test_a_jobs_rows_stay_in_one_pool_however_many_sizes_are_drawn_beside_it(latent):
    requests = [{"n": 3, "steps": 3, "width": 4 * count, "height": 4} for count in range(1, 8)]
    engine, *jobs = engine_with(Pipeline.untuned(checkpoints.load(str(latent)), batch=9), *requests)
    while engine.scheduler.tasks:
        engine.turn()
        assert all(len({row.x.pool for row in job.rows.values()}) <= 1 for job in jobs)
    assert [len(job.decoded) for job in jobs] == [3] * 7
    assert list(engine._pools) == [engine.pipeline.checkpoint.state_shape]  # The others' memory is free.


def test_a_latent_model_takes_one_stage_in_a_turn(latent):
    engine, job = engine_with(Pipeline.untuned(checkpoints.load(str(latent))), {"n": 2, "steps": 1})
    stages = [(engine.turn(), job.images_left, len(job.decoded)) for _ in range(4)]
    assert stages == [(False, 2, 0), (False, 0, 0), (True, 0, 1), (True, 0, 2)]


def test_a_small_picture_takes_a_whole_slot_and_a_large_one_more():
    small, large = task(n=99, weight=0.25), task(n=99, weight=4)
    assert [scheduler_of(8, each).to_denoise()[each] for each in (small, large)] == [8, 2]


@pytest.mark.parametrize("group", ["a", "b"])
@pytest.mark.parametrize(("weight", "steps"), [(4, 1), (1, 4), (0.01, 8)])
def test_jobs_of_different_sizes_get_equal_work_and_not_equal_steps(group, weight, steps):
    large, other = task("a", weight=4), task(group, weight=weight)
    scheduler = scheduler_of(1, large, other)
    served = [each for _ in range(3 * (steps + 1)) for each in scheduler.to_denoise()]
    assert served == [large, *[other] * steps] * 3


@pytest.mark.parametrize("stage", ["prepare", "step", "decode"])
def test_a_picture_too_large_for_memory_fails_alone(latent, monkeypatch, stage):
    owner = LatentCodec if stage == "decode" else Pipeline
    pipeline, original = Pipeline.untuned(checkpoints.load(str(latent)), batch=1), getattr(owner, stage)

    def short_of_memory(self, first, *others):
        is_large = (
            first.width == 32 if stage == "prepare" else (first[0].x.pool if stage == "step" else first).shape[-1] == 16
        )
        if is_large:
            raise MemoryError
        return original(self, first, *others)

    monkeypatch.setattr(owner, stage, short_of_memory)
    engine, large, usual = engine_with(pipeline, {"steps": 2, "width": 32, "weight": 2}, {"steps": 5})
    for _ in range(20):
        with suppress(MemoryError):
            engine.turn()
    assert ("smaller width" in large.error, len(usual.decoded), engine.scheduler.tasks) == (True, 1, [])


@pytest.mark.parametrize("misfit", [{"fingerprint": "other"}, {"steps": 2000}, {"strength": 1}, {"label_pin": "1:a"}])
def test_a_job_that_does_not_fit_its_model_fails_alone(pipeline, misfit):
    engine, bad, good = engine_with(pipeline, misfit, {"steps": 1})
    engine.turn()
    assert (bad.error, len(good.decoded), engine.scheduler.tasks) == (MALFORMED, 1, [])


@pytest.mark.processes
def test_a_job_that_cannot_be_encoded_for_lack_of_memory_is_handed_back_and_stops_no_other(
    pipeline, encoder, monkeypatch
):
    engine, large, small = engine_with(pipeline, {"n": 2}, {"steps": 1})
    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        patched.setattr(Pipeline, "prepare", lambda *_: bytearray(2**60))
        engine.turn()
    engine.turn()
    assert (len(small.decoded), large.has_results, make_draft(large, pipeline, encoder, 60).report.hand_back) == (
        1,
        True,
        True,
    )


@pytest.mark.processes
def test_a_job_goes_on_from_its_saved_states_but_not_in_other_arithmetic(pipeline, encoder):
    engine, first = engine_with(pipeline, {"n": 2})
    for _ in range(3):
        engine.turn()
    saved = make_draft(first, pipeline, encoder, 60, hand_back=True).states
    for signature, work_left in [(pipeline.signature, 12), ("other", 18)]:
        engine, resumed = engine_with(replace(pipeline, signature=signature), {"n": 2, "scratch": saved})
        engine.turn()
        assert resumed.work_left == work_left


@pytest.mark.processes
def test_no_picture_is_lost_with_the_process_that_makes_pngs(pipeline, encoder):
    engine, job = engine_with(pipeline, {"n": 2, "steps": 1})
    engine.turn()
    expected = [pixels for _, pixels in job.decoded]
    encoder._process.kill()
    with pytest.raises(MemoryError):
        make_draft(job, pipeline, encoder, 60)
    made = make_draft(job, pipeline, encoder, 60).images
    assert [png.decode(file).tolist() for file in made.values()] == [pixels.tolist() for pixels in expected]
