"""Noisy and blank pictures from briefly trained models, by sampler, over HTTP."""

import tempfile
from pathlib import Path

from tests.brief_models import TRAINERS, count_bad
from tests.deployment import Deployment

PICTURES, PER_JOB = 64, 16
REQUESTS = {
    "The default": {},
    "Whole chain": {"sampler": "ddpm"},
    "`unipc`, 15": {"sampler": "unipc", "steps": 15},
    "`ddim`, 50": {"sampler": "ddim", "steps": 50},
}


def draw(client, **fields):
    return [file for seed in range(0, PICTURES, PER_JOB) for file in client.draw(n=PER_JOB, seed=seed, **fields)]


def main():
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        for name, train in TRAINERS.items():
            train(Path(folder, name))
        deployment.start_redis()
        deployment.start_worker(*(Path(folder, name) for name in TRAINERS))
        client = deployment.start_api().client
        print("| Model |", " | ".join(REQUESTS), "|")
        for name in TRAINERS:
            counts = [count_bad(draw(client, model=name, **each)) for each in REQUESTS.values()]
            print(f"| {name} |", " | ".join(f"{noisy}, {blank}" for noisy, blank in counts), "|", flush=True)


if __name__ == "__main__":
    main()
