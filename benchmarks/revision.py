"""This checkout beside an earlier revision, over HTTP: which pictures differ, and the ratio of throughput."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import load
from denoised.pictures import png
from denoised.settings import DEFAULT_MODEL
from tests.deployment import DENOISED, ROOT, Client, Deployment, check_out, environment, free_port
from tests.pictures import file_of, quarters

ROUNDS, SECONDS = 6, 5


def serve(resources, code, models):
    """A deployment of the code in that folder. Returns its port."""
    folder, port = resources.enter_context(tempfile.TemporaryDirectory()), free_port()
    deployment = resources.enter_context(Deployment(folder))
    command = [*DENOISED, "serve", "--port", port, "--data-dir", folder, *(f"--model={model}" for model in models)]
    process = deployment.spawn(command, environment() | {"PYTHONPATH": str(code)}, cwd=folder)
    resources.callback(process.wait)
    resources.callback(process.terminate)
    deployment.await_log(process, "is ready")
    return port


def pictures(client):
    """For every model and sampler: new pictures, a variation and a masked edit."""
    image, mask = file_of(quarters()), file_of(np.tile(np.arange(64) < 24, (64, 1)))
    drawn = {}
    for card in client.get("/v1/models").json()["models"]:
        for sampler, allowed in (card["steps"] | card.get("unsafe_samplers", {})).items():
            steps = allowed["max"] if sampler == "fitted" else max(allowed["min"], 10)
            fields = {"model": card["name"], "sampler": sampler, "steps": steps, "seed": 7}
            drawn[card["name"], sampler, "new"] = client.draw(n=2, **fields)
            edits = {"variation": ({}, {}), "masked": ({"mask": mask}, {"strength": 0.4, "resample": 2})}
            for kind, (files, more) in edits.items() if sampler != "fitted" else ():
                job = client.post("/v1/edit", files={"image": image} | files, data=fields | more).json()
                drawn[card["name"], sampler, kind] = client.pictures(job)
    return {case: [png.decode(file).tobytes() for file in files] for case, files in drawn.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("models", nargs="*", type=Path, help="square ones, to compare besides the default")
    options = parser.parse_args()
    models = [DEFAULT_MODEL, *(model.resolve() for model in options.models)]
    with ExitStack() as resources:
        earlier = check_out(options.revision, Path(resources.enter_context(tempfile.TemporaryDirectory())))
        ports = [serve(resources, code, models) for code in (earlier, ROOT)]
        before, now = (pictures(Client(f"http://127.0.0.1:{port}")) for port in ports)
        different = [case for case in before if before[case] != now.get(case)]
        print(f"{len(before) - len(different)} of {len(before)} cases have the same pixels", *different, flush=True)
        for name, clients in {"1 client": 1, "16 clients": 16}.items():
            rates = [[load.rate(port, [load.post()] * clients, SECONDS) for port in ports] for _ in range(ROUNDS)]
            ratios = sorted(ours / theirs for theirs, ours in rates)
            print(
                f"{name:12}{statistics.median(ratios):.3f}× its images a second ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


if __name__ == "__main__":
    main()
