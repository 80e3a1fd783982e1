"""With a trivial network: how fast a worker delivers, how fast polls are, and whether memory stays flat."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil
import redis.asyncio
from fastapi import FastAPI

from benchmarks import load
from denoised.settings import DEFAULT_MODEL
from tests.deployment import DENOISED, Client, Deployment, eventually, free_port, pause, resume


def bare_app():
    app, store = FastAPI(), redis.asyncio.from_url(os.environ["DENOISED_REDIS_URL"])

    @app.get("/jobs/{name}")
    async def read(name: str):
        return {"value": await store.get(name)}

    return app


@contextmanager
def trivial_service(**settings):
    with tempfile.TemporaryDirectory() as folder, Deployment(folder, **settings) as deployment:
        store = deployment.start_redis()
        worker = deployment.start_worker(DEFAULT_MODEL, rig=["--trivial", "--batch", 64])
        yield deployment, store, deployment.start_api(), worker


def count(deployment, name):
    return float(deployment.redis.hget("denoised:counters", name) or 0)


def queue_up(api, jobs, **fields):
    queued = 0
    while queued < jobs:
        queued += sum(map(len, load.drive(api.port, [load.post("application/json", **fields)] * 8, 0.1)[0]))
    return queued


def engine_seconds(worker):
    """The processor time of its main thread."""
    return sum(sum(thread[1:]) for thread in psutil.Process(worker.pid).threads() if thread.id == worker.pid)


def delivery():
    with trivial_service() as (deployment, _, api, worker):
        for jobs, fields in ((200, {"n": 64}), (3000, {"n": 1}), (50, {"n": 64, "sampler": "dpmpp-sde", "steps": 25})):
            pause(worker)
            goal = count(deployment, "jobs:finished") + (queued := queue_up(api, jobs, **fields))
            began, busy, steps = time.perf_counter(), engine_seconds(worker), count(deployment, "evaluations")
            resume(worker)
            eventually(lambda: count(deployment, "jobs:finished") >= goal, 300)  # noqa: B023
            rate = queued * fields["n"] / (time.perf_counter() - began)
            each = (engine_seconds(worker) - busy) / (count(deployment, "evaluations") - steps)
            print(f"{fields!s:50}{rate:6.0f} images/s; the engine's thread {1e6 * each:4.0f} µs a row and step")


def polling():
    with trivial_service() as (deployment, _, api, worker):
        worker.terminate()
        port = free_port()
        bare = ["uvicorn", "--factory", "benchmarks.plumbing:bare_app", "--port", port, "--no-access-log"]
        deployment.spawn([sys.executable, "-m", *bare])
        eventually(lambda: Client(f"http://127.0.0.1:{port}").get("/jobs/a").is_success)
        for queued in (0, 10_000):
            queue_up(api, queued)
            poll, read = load.get(f"/v1/jobs/{api.client.submit()['id']}"), load.get("/jobs/a")
            pairs = [(load.rate(api.port, [poll] * 8, 1), load.rate(port, [read] * 8, 1)) for _ in range(4)]
            ours, share = statistics.median(a for a, _ in pairs), statistics.median(a / b for a, b in pairs)
            print(f"{queued:6} queued: {ours:5.0f} polls/s, {share:.0%} of a bare route's")


def memory():
    with trivial_service(result_ttl_seconds=2) as (deployment, *processes):
        for goal in range(4000, 20_001, 4000):
            while count(deployment, "jobs:finished") < goal:
                load.drive(processes[1].port, [load.post()] * 16, 0.5)
            sizes = [psutil.Process(process.pid).memory_info().rss / 1e6 for process in processes]
            print("{:6} jobs: Redis {:.0f} MB, API {:.0f} MB, worker {:.0f} MB".format(goal, *sizes))


def bulk():
    with trivial_service() as (deployment, _, api, _):
        for n in (5_000, 50_000):
            began, peak = time.perf_counter(), 0
            command = [
                *DENOISED,
                "generate",
                "--url",
                api.client.base_url,
                "-n",
                n,
                "--out",
                deployment.folder / str(n),
            ]
            process = deployment.spawn(command)
            while process.poll() is None:
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.2)
            assert process.returncode == 0, process.log.read_text()
            print(f"generate -n {n}: {n / (time.perf_counter() - began):.0f} images/s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parts = {"delivery": delivery, "polling": polling, "memory": memory, "bulk": bulk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
