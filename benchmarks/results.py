"""Many large results, and many downloads at once: the memory of Redis and the API, and polls meanwhile."""

import argparse
import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import load
from tests import models
from tests.deployment import Deployment, megabytes
from tests.pictures import file_of

ZIPS, ZIP_BYTES, JOBS_AHEAD = 32, 100e6, 4
STALLED_SECONDS = 10


def photograph_like():
    """Its PNG is about as large as a drawn picture's: 430 kB."""
    random = np.random.default_rng(0)
    return file_of((128 + random.normal(0, 3.2, (512, 512, 3))).astype(np.uint8))


def fill(client, gigabytes):
    """With edits of no steps, which cost the worker nothing but its PNGs. Returns a job of 100 MB."""
    picture, jobs = photograph_like(), []

    def submit(n):
        return client.post("/v1/edit", files={"image": picture}, data={"strength": 0, "n": n}).raise_for_status().json()

    image_bytes = len(client.pictures(submit(1))[0])
    n = int(np.ceil(ZIP_BYTES / image_bytes))
    for _ in range(int(np.ceil(gigabytes * 1e9 / (n * image_bytes)))):
        jobs.append(submit(n))
        if len(jobs) > JOBS_AHEAD:
            client.ended(jobs[-1 - JOBS_AHEAD])
    assert {client.ended(job)["status"] for job in jobs} == {"succeeded"}
    return jobs


async def download(port, url, stalled_seconds):
    """The status, and the bytes that came."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
    writer.write(f"GET {url} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    status, received = int((await reader.readline()).split()[1]), 0
    await asyncio.sleep(stalled_seconds)
    while piece := await reader.read(2**20):
        received += len(piece)
    writer.close()
    return status, received


def download_all(port, urls):
    async def run():
        return await asyncio.gather(*(download(port, url, STALLED_SECONDS * (i % 2)) for i, url in enumerate(urls)))

    began = time.perf_counter()
    return asyncio.run(run()), time.perf_counter() - began


def main(gigabytes):
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        models.save(Path(folder, "large"), {"sample_size": 512})
        redis, api = deployment.start_redis(), deployment.start_api()
        workers = [deployment.start_worker(Path(folder, "large"), rig=["--trivial"]) for _ in range(2)]
        began = time.perf_counter()
        jobs = fill(api.client, gigabytes)
        stored = sum(path.stat().st_size for path in deployment.objects())
        print(
            f"{stored / 1e9:.1f} GB in {len(jobs)} jobs, stored in {time.perf_counter() - began:.0f} s; peak memory:"
            f" Redis {megabytes(redis, 'VmHWM'):.0f} MB, a worker {megabytes(workers[0], 'VmHWM'):.0f} MB"
        )

        idle, polls = megabytes(api), []
        with ProcessPoolExecutor(1) as downloader:
            urls = [jobs[i * len(jobs) // ZIPS]["urls"]["zip"] for i in range(ZIPS)]
            downloads = downloader.submit(download_all, api.port, urls)
            while not downloads.done():
                polls += load.drive(api.port, [load.get(jobs[0]["urls"]["job"])], 0.5, pause=0.01)[0][0]
        answers, seconds = downloads.result()
        assert all(status == 200 and received > ZIP_BYTES for status, received in answers), answers
        cuts = statistics.quantiles([seconds * 1e3 for seconds in polls], n=100)
        print(
            f"{ZIPS} zips, half of them stalled for {STALLED_SECONDS} s, all arrived in {seconds:.0f} s;"
            f" the API went from {idle:.0f} MB to a peak of {megabytes(api, 'VmHWM'):.0f} MB"
        )
        print(f"{len(polls)} polls, in ms: median {cuts[49]:.1f}, p99 {cuts[98]:.0f}, worst {max(polls) * 1e3:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=20)
    main(**vars(parser.parse_args()))
