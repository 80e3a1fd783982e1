"""Mixed jobs through random kills, pauses and restarts, a full disk and a full Redis.

Fails if one is lost, ends twice or differs, or if its webhook never comes. The small disk needs root.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from denoised.settings import Settings
from tests import models
from tests.deployment import Deployment, eventually, family_of, kill_with_children
from tests.servers import WEBHOOK_SECRET, Receiver, fill_disk, small_disk

SAMPLERS = [{}, {"sampler": "dpmpp", "steps": 6}, {"eta": 1, "steps": 10}, {"sampler": "ddpm", "steps": 20}]
LONG = {"sampler": "ddpm", "steps": 1000}
PROCESS_FAULTS = ["kill", "pause", "restart"]
DISK_MEGABYTES = 256


class Saboteur:
    def __init__(self, deployment, model, chance):
        self.deployment, self.chance, self.done = deployment, chance, Counter()
        self.starters = {
            "Redis": deployment.start_redis,
            "API": lambda: deployment.start_api(self.port),
            **dict.fromkeys(("worker 1", "worker 2"), lambda: deployment.start_worker(model, wait=False)),
            "webhooks": deployment.start_webhooks,
        }
        self.port, self.processes = None, {}
        for name, start in self.starters.items():
            self.processes[name] = start()
        self.port, self.client = self.processes["API"].port, self.processes["API"].client

    def strike(self, fault):
        if fault in PROCESS_FAULTS:
            name = self.chance.choice(list(self.processes))
            self.done[f"{fault} {name.split()[0]}"] += 1
            getattr(self, fault)(name)
        else:
            self.done[fault.replace("_", " ")] += 1
            getattr(self, fault)()

    def kill(self, name):
        kill_with_children(self.processes[name])
        self.processes[name] = self.starters[name]()

    def restart(self, name):
        self.processes[name].terminate()
        self.processes[name].wait(70)
        self.processes[name] = self.starters[name]()

    def pause(self, name):
        family = family_of(self.processes[name])
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            if number == signal.SIGSTOP:
                self.linger()

    def fill_disk(self):
        """The one that both the results and Redis's file are on. Redis exits when it cannot append."""
        filler = fill_disk(self.deployment.data_folder)
        self.linger(at_least=1)
        filler.unlink()
        time.sleep(0.2)
        if self.processes["Redis"].poll() is not None:
            self.processes["Redis"] = self.starters["Redis"]()

    def fill_redis(self):
        self.deployment.redis.config_set("maxmemory", 1)
        self.linger(at_least=0.4)
        self.deployment.redis.config_set("maxmemory", 0)

    def linger(self, at_least=0):
        leases = max(self.chance.choice([0.1, 0.4, 1.4]), at_least)
        time.sleep(leases * self.deployment.settings["lease_seconds"])


def submit(client, number, fields):
    """As a careful caller does: again, with the same idempotency key, until it is accepted."""
    options = {"json": fields, "headers": {"Idempotency-Key": str(number)}}
    return eventually(lambda: (r := client.post("/v1/generate", **options)).status_code == 202 and r.json(), 120, 0.2)


def run(jobs, faults, seed, lease_seconds):
    chance = random.Random(seed)
    requests = [
        {"seed": chance.randrange(2**32), "n": chance.choice([1, 1, 2, 5])}
        | (chance.choice(SAMPLERS) if i % 100 else LONG)
        for i in range(jobs)
    ]
    kinds = [*PROCESS_FAULTS * 3, "fill_redis", "fill_disk"]
    plan = chance.sample([kinds[turn % len(kinds)] for turn in range(faults)], faults)
    with (
        tempfile.TemporaryDirectory() as folder,
        small_disk(Path(folder, "disk"), DISK_MEGABYTES) as disk,
        Receiver() as receiver,
        Deployment(folder, disk, lease_seconds=lease_seconds) as deployment,
        ThreadPoolExecutor(4) as pool,
    ):
        deployment.settings |= {"webhook_hosts": receiver.host, "webhook_secret": WEBHOOK_SECRET}
        hook = {"webhook": receiver.url()}
        models.save(Path(folder, "tiny"))
        saboteur = Saboteur(deployment, Path(folder, "tiny"), chance)
        client, submissions = saboteur.client, []
        eventually(lambda: client.workers() == 2, 60)
        for turn, fault in enumerate(plan):
            submissions += [(i, pool.submit(submit, client, i, requests[i] | hook)) for i in range(turn, jobs, faults)]
            time.sleep(chance.uniform(0.04, 0.6) * lease_seconds)
            saboteur.strike(fault)
        accepted = [future.result() for _, future in sorted(submissions, key=lambda pair: pair[0])]
        disturbed = [client.pictures(job) for job in accepted]
        assert client.metric("jobs_total", status="succeeded") == jobs
        recoveries = client.metric("recoveries_total")
        undisturbed = [client.submit(**request) for request in requests]
        assert disturbed == [client.pictures(job) for job in undisturbed]
        assert client.metric("queued_evaluations") == 0

        deployment.start_api()  # It collects what the faults left in the store.
        picture_bytes = 2 * sum(len(picture) for pictures in disturbed for picture in pictures)
        eventually(lambda: sum(path.stat().st_size for path in deployment.objects()) == picture_bytes, 60, 1)
        ids = {job["id"] for job in accepted}
        eventually(lambda: {request["job"]["id"] for request in receiver.requests} == ids, 1200, 1)
    print(f"every webhook came; {len(receiver.requests) - jobs} came again")
    print(f"{jobs} jobs ended once each with the undisturbed bytes; {recoveries:.0f} recoveries")
    print(f"{faults} faults: {dict(sorted(saboteur.done.items()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lease-seconds", type=float, default=Settings().lease_seconds)
    run(**vars(parser.parse_args()))
