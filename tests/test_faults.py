"""An accepted job ends exactly once, with the same bytes, through every fault."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import rq

from tests import models
from tests.deployment import eventually, pause, resume
from tests.rigged_worker import CURSED_REQUEST

STEADY = {"n": 3, "seed": 5, "sampler": "ddpm", "steps": 160}
SLOW = ["--delay", 0.05]
LEASE_SECONDS = 2  # Any shorter, and a busy machine could take a job from a living worker.


@pytest.fixture
def api(deployment):
    deployment.settings["lease_seconds"] = LEASE_SECONDS
    return deployment.start_api().client


@pytest.fixture(scope="module")
def undisturbed(shared):
    return shared.api.client.draw(**STEADY)


def evaluations(deployment):
    return float(deployment.redis.hget("denoised:counters", "evaluations"))


def await_saved_state(deployment, job):
    eventually(lambda: deployment.redis.hexists(f"denoised:files:{job['id']}", "state:0"))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_workers_job_resumes_elsewhere(deployment, api, tiny, undisturbed, fault):
    first = deployment.start_worker(tiny, rig=SLOW, save_seconds=0.05)
    job = api.when(api.submit(**STEADY), lambda job: job["progress"]["fraction"] > 0.25)
    await_saved_state(deployment, job)
    first.send_signal(fault)
    before = evaluations(deployment)
    deployment.start_worker(tiny)
    api.when(job, lambda job: job["attempts"] == 2, seconds=10)
    assert api.pictures(job) == undisturbed
    assert evaluations(deployment) - before < 0.85 * job["progress"]["total"]

    if fault == signal.SIGSTOP:
        ended = api.job(job)
        resume(first)
        deployment.await_log(first, f"job {job['id']} dropped")
        assert api.job(job) == ended
        assert sorted(deployment.redis.hkeys(f"denoised:files:{job['id']}")) == [b"0", b"1", b"2"]


def test_sigterm_hands_back_with_state_and_uses_no_attempt(deployment, api, tiny, undisturbed):
    deployment.forks = False  # The exit status is tested.
    first = deployment.start_worker(tiny, rig=SLOW)
    deployment.forks = True
    job = api.when(api.submit(**STEADY), lambda job: job["progress"]["done"] > 30)
    first.terminate()
    assert first.wait(10) == 0
    assert (api.job(job)["status"], api.workers()) == ("queued", 0)
    eventually(lambda: api.get("/readyz").status_code == 503)
    deployment.start_worker(tiny)
    assert api.pictures(job) == undisturbed
    assert (api.job(job)["attempts"], evaluations(deployment)) == (1, job["progress"]["total"])


def test_a_redis_outage_loses_nothing_and_counts_against_nobody(deployment, api, tiny, undisturbed):
    deployment.start_worker(tiny, rig=SLOW)
    running = api.running(api.submit(**STEADY))
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(api.get, f"/v1/jobs/{running['id']}", headers={"Prefer": "wait"})
        accepted = [api.submit(seed=seed, steps=2) for seed in range(20)]
        deployment.redis_process.kill()
        refused = api.post("/v1/generate")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert api.get("/healthz").status_code == 200
        time.sleep(LEASE_SECONDS + 1)
        deployment.start_redis()
        assert waiter.result().json()["status"] == "succeeded"
    assert api.pictures(running) == undisturbed
    assert {(job["status"], job["attempts"]) for job in map(api.ended, [running, *accepted])} == {("succeeded", 1)}


def test_a_paused_redis_gives_503(deployment, api, tiny):
    pause(deployment.redis_process)
    assert api.get("/v1/jobs/anything").status_code == 503
    resume(deployment.redis_process)
    assert api.get("/v1/jobs/anything").status_code == 404


def test_a_job_that_kills_workers_fails_alone(deployment, api, tiny, undisturbed):
    worker = deployment.start_worker(tiny, rig=["--delay", 0.01, "--fault", "sticky"])
    innocent = api.running(api.submit(**STEADY))
    poison, deaths = api.submit(**CURSED_REQUEST), iter(["crash", "hang", "crash", "crash"])

    def has_ended():
        nonlocal worker
        if worker.poll() is not None:
            assert worker.returncode != 0
            rig = ["--delay", 0.01, "--fault", next(deaths, "crash")]
            worker = deployment.start_worker(tiny, rig=rig, wait=False, watchdog_seconds=1)
        return api.job(poison)["finished_at"]

    eventually(has_ended, 120)
    assert [api.job(poison)[field] for field in ("status", "attempts")] == ["failed", 5]
    assert "died 3 times" in api.job(poison)["error"]
    assert api.pictures(innocent) == undisturbed
    assert "a step has hung" in deployment.logs()


@pytest.mark.parametrize("fault", ["nan", "inf"])
def test_nan_fails_its_job_and_spares_the_batch(deployment, api, tiny, undisturbed, fault):
    deployment.start_worker(tiny, rig=["--delay", 0.005, "--fault", fault])
    innocent = api.running(api.submit(**STEADY))
    response = api.post("/v1/generate", json=CURSED_REQUEST, headers={"Accept": "image/png"})
    assert (response.status_code, "NaN or infinity" in response.json()["detail"]) == (500, True)
    assert api.get(response.json()["instance"]).json()["images"] == []
    assert api.pictures(innocent) == undisturbed


def test_running_out_of_memory_loses_no_job(deployment, api, tiny, undisturbed):
    deployment.start_worker(tiny, rig=["--fault", "memory"])
    assert api.draw(**STEADY) == undisturbed
    assert "batches of 2" in deployment.logs()


def test_running_out_of_memory_outside_a_step_loses_no_job_either(deployment, api, tiny, undisturbed):
    worker = deployment.start_worker(tiny, rig=["--delay", 0.01, "--fault", "elsewhere"])
    job = api.running(api.submit(**STEADY))
    assert api.get(job["urls"]["preview"]).is_success
    assert api.pictures(job) == undisturbed
    assert (api.job(job)["attempts"], worker.poll(), worker.log.read_text().count("out of memory")) == (1, None, 6)


def test_malformed_payloads_fail_alone_and_run_nothing(deployment, api, tiny, tmp_path):
    worker = deployment.start_worker(tiny)
    pause(worker)
    damaged = [api.submit() for _ in range(3)]
    disagreeing = json.dumps(damaged[0]["request"] | {"n": 2})
    for job, description in zip(damaged, [disagreeing, b"\xffjunk", "7"], strict=True):
        deployment.redis.hset(f"rq:job:{job['id']}", "description", description)
    [queue] = rq.Queue.all(deployment.redis)
    foreign = queue.enqueue("os.mkdir", str(tmp_path / "ran"))
    queue.push_job_id("never-existed")
    sound = api.submit()
    resume(worker)
    assert api.ended(sound)["status"] == "succeeded"
    assert api.ended(damaged[0])["error"] == "its payload in the queue is malformed"
    assert [api.get(job["urls"]["job"]).status_code for job in damaged] == [200, 410, 410]
    assert [job["id"] for job in api.get("/v1/jobs").json()["jobs"]] == [sound["id"], damaged[0]["id"]]
    assert api.delete(damaged[1]["urls"]["job"]).status_code == 204
    assert foreign.id not in queue.job_ids and not (tmp_path / "ran").exists()


def test_a_job_is_never_drawn_by_other_weights(deployment, tiny, tmp_path, undisturbed):
    deployment.settings |= {"replaced_model_seconds": 3, "lease_seconds": LEASE_SECONDS}
    api = deployment.start_api().client
    old = deployment.start_worker(tiny, rig=["--delay", 0.01])
    models.save(tmp_path / "tiny", seed=1)
    early, stranded = api.submit(**STEADY), api.submit(n=64, sampler="ddpm")
    deployment.start_worker(tmp_path / "tiny")
    eventually(lambda: len(api.get("/v1/models").json()["models"]) == 2)
    assert api.pictures(early) == undisturbed
    assert api.draw(**STEADY) != undisturbed
    repeat = {"json": early["request"], "headers": {"Idempotency-Key": "pinned"}}
    pinned = api.post("/v1/generate", **repeat).json()
    old.terminate()
    assert "its model was replaced" in api.ended(stranded)["error"]
    assert api.post("/v1/generate", json=early["request"]).status_code == 409
    assert api.post("/v1/generate", **repeat).json()["id"] == pinned["id"]


def test_a_rolling_restart_fails_no_request(deployment, tiny):
    deployment.forks = False  # The exit statuses are tested.
    worker, old = deployment.start_worker(tiny, rig=SLOW), deployment.start_api()
    deployment.forks = True
    with ThreadPoolExecutor() as pool:
        picture = pool.submit(old.client.post, "/v1/generate", json={"steps": 60}, headers={"Accept": "image/png"})
        document = pool.submit(old.client.post, "/v1/generate", json=STEADY, headers={"Prefer": "wait"})
        new = deployment.start_api()
        eventually(lambda: len(new.client.get("/v1/jobs").json()["jobs"]) == 2)
        deployment.start_worker(tiny, wait=False)
        old.terminate()
        worker.terminate()
        assert picture.result().content.startswith(b"\x89PNG")
        assert new.client.ended(document.result().json())["status"] == "succeeded"
    assert (old.wait(10), worker.wait(10)) == (0, 0)
