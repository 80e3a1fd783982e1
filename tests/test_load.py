"""Caps, fairness, expiry and operating under load."""

import asyncio
import json
import resource
import subprocess
import sys
import time
from datetime import datetime

import pytest
from rq.job import Job

from tests.deployment import Client, eventually, free_port, pause, resume


def test_queued_work_is_capped_for_each_key_and_overall(deployment, tiny):
    api = deployment.start_api(key="a", api_keys="a,b", max_queued_per_key=100, max_queued=150)
    first, second = api.client, Client(api.client.base_url, "b")
    pause(deployment.start_worker(tiny))
    job = first.submit(steps=100)
    refusals = [
        first.post("/v1/generate", json={"steps": 1}),
        second.post("/v1/generate", json={"steps": 51}),
    ]
    assert [(r.status_code, "retry-after" in r.headers) for r in refusals] == [(429, True), (503, True)]
    assert second.post("/v1/generate", json={"steps": 101}).status_code == 422
    first.post(f"/v1/jobs/{job['id']}/cancel")
    first.submit(steps=100)


def test_one_key_cannot_take_all_the_storage(deployment, tiny):
    greedy = deployment.start_api(key="a", api_keys="a,b", max_stored_bytes=80_000).client
    pause(deployment.start_worker(tiny))
    assert [greedy.post("/v1/generate").status_code for _ in range(20)][::19] == [202, 429]
    Client(greedy.base_url, "b").submit(n=4)
    assert greedy.post("/v1/generate", json={"n": 80}).status_code == 422


def test_nothing_of_a_job_is_left_after_expiry(deployment, tiny):
    client = deployment.start_api(result_ttl_seconds=1).client
    deployment.start_worker(tiny, rig=["--fault", "nan"])
    jobs = [
        client.post("/v1/generate", headers={"Idempotency-Key": "k"}).json(),
        client.submit(sampler="ddim", steps=3),
    ]
    jobs += [client.running(client.submit(n=64, sampler="ddpm")), client.submit(n=64, sampler="ddpm")]
    client.get(jobs[2]["urls"]["preview"])
    for job in jobs[:1:-1]:
        client.post(f"/v1/jobs/{job['id']}/cancel")
    redis = deployment.redis

    def everything():
        readers = {b"hash": redis.hgetall, b"set": redis.smembers, b"string": redis.get, b"none": str}
        readers |= {
            b"zset": lambda key: redis.zrange(key, 0, -1),
            b"stream": redis.xrange,
            b"list": lambda key: redis.lrange(key, 0, -1),
        }
        return repr({key: readers[redis.type(key)](key) for key in redis.keys()})  # noqa: SIM118

    eventually(lambda: not any(job["id"] in everything() for job in jobs))
    assert not redis.exists("denoised:totals")
    eventually(lambda: not deployment.objects())


def test_one_keys_backlog_does_not_starve_anothers_job(deployment, tiny):
    greedy = deployment.start_api(key="a", api_keys="a,b").client
    deployment.start_worker(tiny, rig=["--delay", 0.02])
    backlog = [greedy.submit(n=4, steps=20) for _ in range(150)]
    Client(greedy.base_url, "b").draw(n=4, steps=20)
    assert greedy.job(backlog[-1])["queue_position"] > 100


def test_position_and_time_left_are_honest(deployment, tiny):
    client = deployment.start_api().client
    deployment.start_worker(tiny, rig=["--delay", 0.1, "--trivial"])
    jobs = [client.submit(n=2, steps=5) for _ in range(90)]
    for job in jobs[30:60]:
        client.delete(f"/v1/jobs/{job['id']}")
    client.ended(jobs[8])
    asked_at, forecasts = time.time(), [client.job(job) for job in (jobs[70], jobs[-1])]
    assert forecasts[1]["queue_position"] - forecasts[0]["queue_position"] in range(15, 20)
    for forecast in forecasts:
        taken = datetime.fromisoformat(client.ended(forecast)["finished_at"]).timestamp() - asked_at
        assert forecast["eta_seconds"] == pytest.approx(taken, rel=0.25)


def test_a_new_worker_shares_a_queued_backlog_and_rq_info_is_right(deployment, tiny):
    client = deployment.start_api().client
    first = deployment.start_worker(tiny, rig=["--delay", 0.05, "--trivial"])
    jobs = [client.submit(n=8, sampler="ddpm") for _ in range(6)]
    second = deployment.start_worker(tiny, rig=["--delay", 0.05, "--trivial"])
    client.running(jobs[3])

    def rq_info():
        command = [sys.executable, "-m", "rq.cli", "info", "--raw", "--url", deployment.settings["redis_url"]]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    report = eventually(lambda: (report := rq_info()).count(" busy ") == 2 and report)
    assert ":local 2, 4 executing, 0 finished, 0 failed" in report
    stored = [Job.fetch(job["id"], deployment.redis, serializer="json") for job in jobs]
    assert len({job.worker_name for job in stored[:4]}) == 2 and json.loads(stored[0].description) == jobs[0]["request"]
    assert [client.job(job)["status"] for job in jobs] == ["running"] * 4 + ["queued"] * 2
    assert first.poll() is second.poll() is None


def test_more_waiting_clients_than_the_soft_file_limit_share_few_connections(deployment, tiny):
    deployment.forks = False
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))  # For the API to inherit.
    try:
        client = deployment.start_api().client
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    deployment.forks = True
    worker = deployment.start_worker(tiny)
    pause(worker)
    jobs = [client.submit(steps=1) for _ in range(10)]

    async def ask(path):
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nPrefer: wait\r\nConnection: close\r\n\r\n".encode())
        answer = await reader.read()
        writer.close()
        return answer

    async def crowd():
        answers = asyncio.gather(*(ask(job["urls"][kind]) for job in jobs for kind in ("job", "events") * 25))
        await asyncio.sleep(2)
        connections = deployment.redis.info()["connected_clients"]
        resume(worker)
        return connections, await answers

    connections, answers = asyncio.run(crowd())
    assert connections < 45
    assert sum(b'"succeeded"' in answer for answer in answers) == 500


def test_redis_with_a_password_and_tls(deployment, tiny, tmp_path):
    certificate, key, port = tmp_path / "redis.crt", tmp_path / "redis.key", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *subject,
    ]
    subprocess.run(make, check=True, capture_output=True)
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    server = ["redis-server", "--bind", "127.0.0.1", "--port", 0, "--save", "", "--requirepass", "hunter2"]
    deployment.spawn([*server, *tls], cwd=tmp_path)
    deployment.settings["redis_url"] = f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    deployment.start_worker(tiny)
    one, other = deployment.start_api().client, deployment.start_api().client
    assert len(other.pictures(one.submit())) == 1
    assert "hunter2" not in deployment.logs()
