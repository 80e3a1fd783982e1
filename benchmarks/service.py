"""This service beside servers of diffusers and OpenVINO, over HTTP and at equal fidelity."""

import sys
import tempfile

import numpy as np
import psutil
import torch

from benchmarks import load
from benchmarks.reference import SEEDS, score
from denoised.model import checkpoints
from denoised.pictures import png
from denoised.settings import DEFAULT_MODEL
from tests.deployment import DENOISED, Client, Deployment, environment, eventually, free_port

SECONDS = 15
LONG_JOB = 64
MOST_STEPS = 20


def fidelity(model, client, **fields):
    response = client.post("/v1/generate", json={"n": len(SEEDS), "seed": 0, **fields}, headers={"Accept": "image/png"})
    grid = torch.from_numpy(png.decode(response.raise_for_status().content))
    return score(
        model, grid.unfold(0, 32, 32).unfold(1, 32, 32).flatten(0, 1)[: len(SEEDS)].permute(0, 2, 3, 1).numpy()
    ).fidelity


def fewest_steps(model, client, target, guess):
    """And the fidelity that they reach. If no count reaches the target, the guess."""
    reached = {guess: fidelity(model, client, steps=guess)}
    if reached[guess] < target and fidelity(model, client, steps=MOST_STEPS) < target:
        return guess, reached[guess]
    direction = -1 if reached[guess] >= target else 1
    while (reached[guess] >= target) == (direction < 0):
        guess += direction
        reached[guess] = fidelity(model, client, steps=guess)
    return min((steps, value) for steps, value in reached.items() if value >= target)


def measure(port, **fields):
    """For each scenario: images a second, and the p50 and p99 latency of one-image requests."""
    results = {}
    for name, sizes in {"1 client": [1], "16 clients": [1] * 16, "mix": [LONG_JOB, 1, 1, 1, 1]}.items():
        latencies, seconds = load.drive(port, [load.post(n=n, **fields) for n in sizes], SECONDS)
        short = [taken for n, own in zip(sizes, latencies, strict=True) if n == 1 for taken in own]
        images = sum(n * len(own) for n, own in zip(sizes, latencies, strict=True))
        results[name] = images / seconds, *np.percentile(short, [50, 99])
    return results


def run_server(name, model, target=None, guess=None):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        command = [sys.executable, "-m", "benchmarks.peers", name, port]
        process = deployment.spawn(
            command if target else [*DENOISED, "serve", "--port", port, "--data-dir", folder], environment()
        )
        client, trial = Client(f"http://127.0.0.1:{port}"), {"n": 1, "seed": 0, "steps": 6}
        try:
            job = eventually(
                lambda: (r := client.post("/v1/generate", json=trial, timeout=600)).is_success and r, 600, 1
            )
            if target:
                steps, reached = fewest_steps(model, client, target, guess)
                return steps, reached, measure(port, steps=steps)
            client.ended(job.json())
            return client.ended(client.submit())["request"]["steps"], fidelity(model, client), measure(port)
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()


def main():
    model = checkpoints.load(DEFAULT_MODEL)
    servers = {"denoised": run_server("denoised", model)}
    target, ours = servers["denoised"][1:]
    servers["tuned"] = run_server("tuned", model, target, guess=12)
    for name in ("openvino", "openvino-int8", "stock"):
        servers[name] = run_server(name, model, target, guess=servers["tuned"][0])
    print("| Server | Steps | Fidelity | Scenario | Images/s | p50, s | p99, s | Our throughput | Our p99 |")
    for name, (steps, reached, results) in servers.items():
        for scenario, (rate, p50, p99) in results.items():
            print(
                f"| {name} | {steps} | {reached:.1f} | {scenario} | {rate:.2f} | {p50:.2f} | {p99:.2f}"
                f" | {ours[scenario][0] / rate:.1f}× | {p99 / ours[scenario][2]:.1f}× |"
            )


if __name__ == "__main__":
    main()
