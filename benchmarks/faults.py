"""Mixed jobs through random kills, pauses and restarts. Fails if one is lost, ends twice or differs."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from denoised.settings import Settings
from tests import models
from tests.deployment import Deployment, eventually, pause, resume

SAMPLERS = [{}, {"sampler": "dpmpp", "steps": 6}, {"eta": 1, "steps": 10}, {"sampler": "ddpm", "steps": 20}]
LONG = {"sampler": "ddpm", "steps": 1000}


class Saboteur:
    def __init__(self, deployment, model, chance):
        self.lease_seconds = deployment.settings["lease_seconds"]
        self.chance, self.done = chance, Counter()
        self.starters = {
            "Redis": deployment.start_redis,
            "API": lambda: deployment.start_api(self.port),
            **dict.fromkeys(("worker 1", "worker 2"), lambda: deployment.start_worker(model, wait=False)),
        }
        self.port, self.processes = None, {}
        for name, start in self.starters.items():
            self.processes[name] = start()
        self.port, self.client = self.processes["API"].port, self.processes["API"].client

    def strike(self):
        name = self.chance.choice(list(self.processes))
        fault, process = self.chance.choice(["kill", "pause", "restart"]), self.processes[name]
        self.done[f"{fault} {name.split()[0]}"] += 1
        if fault == "pause":
            pause(process)
            time.sleep(self.chance.choice([0.1, 0.4, 1.4]) * self.lease_seconds)
            resume(process)
        else:
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            process.wait(40)
            self.processes[name] = self.starters[name]()


def submit(client, number, fields):
    """As a careful caller does: again, with the same idempotency key, until it is accepted."""
    options = {"json": fields, "headers": {"Idempotency-Key": str(number)}}
    return eventually(lambda: (r := client.post("/v1/generate", **options)).status_code == 202 and r.json(), 120, 0.2)


def run(jobs, faults, seed, lease_seconds, kind=Deployment):
    chance = random.Random(seed)
    requests = [
        {"seed": chance.randrange(2**32), "n": chance.choice([1, 1, 2, 5])}
        | (chance.choice(SAMPLERS) if i % 100 else LONG)
        for i in range(jobs)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        kind(folder, lease_seconds=lease_seconds) as deployment,
        ThreadPoolExecutor(4) as pool,
    ):
        models.save(Path(folder, "tiny"))
        saboteur = Saboteur(deployment, Path(folder, "tiny"), chance)
        client, submissions = saboteur.client, []
        eventually(lambda: client.workers() == 2, 60)
        for turn in range(faults):
            submissions += [(i, pool.submit(submit, client, i, requests[i])) for i in range(turn, jobs, faults)]
            time.sleep(chance.uniform(0.04, 0.6) * lease_seconds)
            saboteur.strike()
        accepted = [future.result() for _, future in sorted(submissions, key=lambda pair: pair[0])]
        disturbed = [client.pictures(job) for job in accepted]
        counters = {name.decode(): float(n) for name, n in deployment.redis.hgetall("denoised:counters").items()}
        assert counters["jobs:finished"] == jobs, counters
        undisturbed = [client.submit(**request) for request in requests]
        assert disturbed == [client.pictures(job) for job in undisturbed]
    print(f"{jobs} jobs ended once each with the undisturbed bytes; {counters.get('recoveries', 0):.0f} recoveries")
    print(f"{faults} faults: {dict(sorted(saboteur.done.items()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lease-seconds", type=float, default=Settings().lease_seconds)
    run(**vars(parser.parse_args()))
