"""Fidelity against evaluations, and whether the default's pictures are distributed as they should be."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from benchmarks.reference import SEEDS, score, unipc_karras
from denoised.evaluation.distances import Estimate, Features
from denoised.model.loading import load_pipeline
from denoised.pictures import png
from denoised.settings import DEFAULT_MODEL, read_settings


def plot(curves, path):
    _, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, points in curves.items():
        axes.plot(list(points), [quality.fidelity for quality in points.values()], "o-", label=name)
    axes.set(xlabel="network evaluations an image", ylabel="fidelity, dB", xticks=range(4, 16))
    axes.grid(alpha=0.3)
    axes.legend()
    plt.savefig(path)


def paired_kernel_distance(first, second):
    """KID between pictures of the same seeds. Without each seed's own pair it is unbiased, and far less noisy."""

    def kernel(left, right):
        return (left @ right.T / left.shape[1] + 1) ** 3

    terms = kernel(first, first) + kernel(second, second) - kernel(first, second) - kernel(second, first)
    by_seed = terms.fill_diagonal_(0).sum(dim=1) / (len(terms) - 1)
    return Estimate(float(by_seed.mean()), float(2 * by_seed.std() / len(terms) ** 0.5))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/fidelity.png"))
    options, pipeline = parser.parse_args(), load_pipeline(DEFAULT_MODEL, read_settings())
    model, samplers = pipeline.checkpoint, pipeline.samplers

    def evaluate(x, timestep):
        return pipeline.denoiser(x.to(pipeline.device), [int(timestep)] * len(x), [0] * len(x)).cpu()

    def draw(sampler, steps, seeds):
        if sampler == "diffusers UniPC, Karras":
            return unipc_karras(evaluate, seeds, steps)
        return pipeline.draw(pipeline.recipe(samplers.table(sampler, steps)), seeds).pixels

    counts = {
        "fitted": samplers.fitted_steps,
        "unipc": (6, 10, 12, 15),
        "diffusers UniPC, Karras": (6, 10, 12, 15),
    }
    curves = {name: {steps: score(model, draw(name, steps, SEEDS)) for steps in counts[name]} for name in counts}
    for name, points in curves.items():
        for steps, quality in points.items():
            print(f"{name:26}{steps:3} evaluations  {quality}", flush=True)
    plot(curves, options.plot)

    def features(pixels):
        return network(torch.from_numpy(png.signed_planes(pixels)))

    network, seeds = Features(pipeline.device), range(10_000, 10_000 + options.samples)
    target = features(draw("unipc", 30, seeds))
    for name, steps in [*(("fitted", steps) for steps in counts["fitted"]), ("diffusers UniPC, Karras", 12)]:
        distance = paired_kernel_distance(features(draw(name, steps, seeds)), target)
        print(f"{name:26}{steps:3} evaluations  DINOv2 KID {distance.value:.3f} ± {distance.error:.3f}")


if __name__ == "__main__":
    main()
