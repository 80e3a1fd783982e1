"""Fidelity against evaluations, and whether the default's pictures are distributed as they should be."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from benchmarks.reference import SEEDS, score, unipc_karras
from denoised.evaluation.distances import Features, kernel_distance
from denoised.model import drawing
from denoised.model.loading import repertoire_of
from denoised.model.network import load_network
from denoised.model.quality import levels
from denoised.settings import DEFAULT_MODEL, read_settings


def plot(curves, path):
    _, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, points in curves.items():
        axes.plot(list(points), [quality.fidelity for quality in points.values()], "o-", label=name)
    axes.set(xlabel="network evaluations an image", ylabel="fidelity, dB", xticks=range(4, 16))
    axes.grid(alpha=0.3)
    axes.legend()
    plt.savefig(path)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=192)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/fidelity.png"))
    options, network = parser.parse_args(), load_network(DEFAULT_MODEL, read_settings())
    model, repertoire = network.checkpoint, repertoire_of(network)

    def draw(sampler, steps, seeds):
        if sampler == "diffusers UniPC, Karras":
            return unipc_karras(lambda x, t: network(x.to(network.device), [(int(t), 0)] * len(x)).cpu(), seeds, steps)
        rows = drawing.start(model, repertoire.table(sampler, steps), seeds)
        return levels(drawing.finish(network, rows, network.batch)).cpu()

    counts = {
        "fitted": repertoire.fitted_steps,
        "unipc": (6, 10, 12, 15),
        "diffusers UniPC, Karras": (6, 10, 12, 15),
    }
    curves = {name: {steps: score(model, draw(name, steps, SEEDS)) for steps in counts[name]} for name in counts}
    for name, points in curves.items():
        for steps, quality in points.items():
            print(f"{name:26}{steps:3} evaluations  {quality}", flush=True)
    plot(curves, options.plot)

    features, count = Features(network.device), options.samples
    target = features(draw("unipc", 30, range(10_000, 10_000 + count)) / 127.5 - 1)
    for name, steps in [("fitted", repertoire.calibration.default_steps), ("diffusers UniPC, Karras", 12)]:
        distance = kernel_distance(features(draw(name, steps, range(count)) / 127.5 - 1), target)
        print(f"{name:26}{steps:3} evaluations  DINOv2 KID {distance.value:.3f} ± {distance.error:.3f}")


if __name__ == "__main__":
    main()
