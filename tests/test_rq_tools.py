"""RQ's own tools do what they say to our jobs."""

import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import rq

from tests import models
from tests.deployment import eventually, free_port
from tests.forking import ForkingDeployment
from tests.pictures import file_of, quarters
from tests.rigged_worker import CURSED_REQUEST

pytestmark = pytest.mark.processes

LONG = {"n": 16, "sampler": "ddpm"}  # It fills the worker.


def run_rq(deployment, command, *arguments):
    url = ["--url", deployment.settings["redis_url"]]
    return subprocess.check_output([sys.executable, "-m", "rq.cli", command, *url, *arguments], text=True)


def queue_of(job):
    return "{model}@{fingerprint}:local".format(**job["request"])


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    with ForkingDeployment(tmp_path_factory.mktemp("rq"), lease_seconds=2) as deployment:
        deployment.start_redis()
        deployment.worker = deployment.start_worker(tiny, rig=["--delay", 0.02, "--fault", "nan"])
        deployment.client = deployment.start_api().client
        yield deployment


@pytest.fixture
def client(service):
    yield service.client
    for job in service.client.get("/v1/jobs").json()["jobs"]:
        service.client.delete(job["urls"]["job"])
    assert service.worker.poll() is None and not service.redis.hexists("denoised:counters", "script_errors")


@pytest.fixture(scope="module")
def dashboard(service):
    port = free_port()
    program = Path(sys.executable).with_name("rq-dashboard")
    service.spawn([program, "--bind", "127.0.0.1", "--port", port, "--redis-url", service.settings["redis_url"]])
    with httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
        eventually(lambda: http.get("/").is_success)
        yield http


def test_suspend_lets_running_jobs_finish_and_resume_starts_the_rest(service, client):
    running = client.running(client.submit(sampler="ddpm", steps=80))
    run_rq(service, "suspend")
    waiting = client.submit()
    assert client.ended(running)["status"] == "succeeded"
    eventually(lambda: " suspended " in run_rq(service, "info", "--raw"))
    assert client.job(waiting)["status"] == "queued" and "rq resume" in client.job(waiting)["waiting_for"]
    run_rq(service, "resume")
    assert client.ended(waiting)["status"] == "succeeded"


def test_empty_removes_waiting_jobs_and_their_charges(service, client):
    running = client.running(client.submit(**LONG))
    charged = client.metric("stored_bytes")
    waiting = [client.submit(**LONG), client.post("/v1/generate", json=LONG, headers={"Idempotency-Key": "k"}).json()]
    waiting.append(client.post("/v1/edit", files={"image": file_of(quarters())}, data=LONG).json())
    assert "3 jobs removed" in run_rq(service, "empty", queue_of(running))
    eventually(lambda: client.metric("stored_bytes") == charged)
    assert client.metric("queued_evaluations") == running["progress"]["total"]
    assert not any(service.redis.keys(f"*{job['id']}*") for job in waiting)
    assert [job["id"] for job in client.get("/v1/jobs").json()["jobs"]] == [running["id"]]
    assert client.post("/v1/generate", json=LONG, headers={"Idempotency-Key": "k"}).json()["id"] != waiting[1]["id"]


def test_requeue_draws_a_failed_edit_even_after_its_model_was_retired(deployment, tiny, tmp_path):
    deployment.settings |= {"lease_seconds": 2, "replaced_model_seconds": 0.5}
    client = deployment.start_api().client
    faulty = deployment.start_worker(tiny, rig=["--fault", "nan"])
    edit = {"files": {"image": file_of(quarters())}, "data": CURSED_REQUEST | {"strength": 1, "seed": 1}}
    job = client.ended(client.post("/v1/edit", **edit).json())
    assert job["status"] == "failed"
    faulty.terminate()
    models.save(tmp_path / "tiny", seed=1)
    deployment.start_worker(tmp_path / "tiny")
    eventually(lambda: not deployment.redis.hexists("denoised:cards", queue_of(job).removesuffix(":local")))
    assert f"{queue_of(job)} 0, 0 executing, 0 finished, 1 failed" in run_rq(deployment, "info", "--raw")

    deployment.start_worker(tiny)
    run_rq(deployment, "requeue", "--queue", queue_of(job), "--all")
    eventually(lambda: client.metric("jobs_total", status="succeeded") == 1)  # With nobody asking for the job.
    again = client.post("/v1/edit", files=edit["files"], data=job["request"]).json()
    assert client.pictures(job) == client.pictures(again)
    assert client.job(job)["error"] is None and client.job(job)["expires_at"] > job["expires_at"]
    assert "2 finished, 0 failed" in run_rq(deployment, "info", "--raw")
    assert client.metric("queued_evaluations") == 0


def test_the_dashboard_lists_requeues_and_deletes(service, client, dashboard):
    jobs = {"finished": client.ended(client.submit()), "failed": client.ended(client.submit(**CURSED_REQUEST))}
    jobs["started"], jobs["queued"] = client.running(client.submit(**LONG)), client.submit(**LONG)
    jobs["canceled"] = client.post(f"/v1/jobs/{client.submit(**LONG)['id']}/cancel").json()
    [queue] = dashboard.get("/0/data/queues.json").json()["queues"]
    for state, job in jobs.items():
        assert dashboard.get(queue[f"{state}_url"]).is_success
        [listed] = dashboard.get(f"/0/data/jobs/{queue['name']}/{state}/8/asc/1.json").json()["jobs"]
        assert listed["id"] == job["id"] and f'"seed":{job["request"]["seed"]}' in listed["description"]
        assert dashboard.get(f"/0/data/job/{job['id']}.json").json()["status"] == state
    assert "NaN or infinity" in dashboard.get(f"/0/data/job/{jobs['failed']['id']}.json").json()["exc_info"]
    [worker] = dashboard.get("/0/data/workers.json").json()["workers"]
    assert (worker["pid"], worker["queues"]) == (service.worker.pid, [queue["name"]])

    dashboard.post(f"/job/{jobs['failed']['id']}/requeue").raise_for_status()
    client.when(jobs["failed"], lambda job: (job["status"], job["attempts"]) == ("failed", 2))
    for job in reversed(jobs.values()):
        assert dashboard.post(f"/job/{job['id']}/delete").json() == {"status": "OK"}
    service.await_log(service.worker, f"job {jobs['started']['id']} dropped")
    eventually(lambda: client.metric("stored_bytes") == 0 and not service.objects())
    assert {client.get(job["urls"]["job"]).status_code for job in jobs.values()} == {404}


def test_cancel_stops_a_running_job_and_a_waiting_one(service, client):
    jobs = [client.running(client.submit(**LONG)), client.submit(**LONG)]
    for job in reversed(jobs):
        rq.cancel_job(job["id"], service.redis, serializer="json")
    eventually(lambda: client.metric("queued_evaluations") == 0)
    assert [(job["status"], bool(job["expires_at"])) for job in map(client.job, jobs)] == [("canceled", True)] * 2
    service.await_log(service.worker, f"job {jobs[0]['id']} dropped")


def test_cancel_leaves_an_ended_job_as_it_is(service, client):
    job = client.ended(client.submit())
    rq.cancel_job(job["id"], service.redis, serializer="json")
    assert client.job(job) == job
    assert rq.Queue(queue_of(job), service.redis).finished_job_registry.get_job_ids() == [job["id"]]


def test_the_dashboard_empties_a_list(service, client, dashboard):
    jobs = [client.ended(client.submit()) for _ in range(2)]
    dashboard.post(f"/queue/{queue_of(jobs[0])}/finished/empty").raise_for_status()
    eventually(lambda: client.metric("stored_bytes") == 0 and not service.objects())


def test_another_programs_queue_in_the_same_redis_is_left_alone(service, client):
    theirs = rq.Queue("mail@home", service.redis)
    job = theirs.enqueue("os.getpid", job_id="a" * 32)
    time.sleep(1)
    assert theirs.job_ids == [job.id] and theirs.fetch_job(job.id) and theirs in rq.Queue.all(service.redis)
    theirs.delete()
