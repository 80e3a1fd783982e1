"""Training images a second, beside a plain diffusers loop on the same architecture and batch."""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

from benchmarks.timing import median_seconds
from denoised.data import dataset as datasets
from denoised.model.runtime import devices
from denoised.training.batch import settle_batch
from denoised.training.plan import Flags, make_plan
from denoised.training.trainer import Trainer


def diffusers_step(plan, dataset, device):
    """The loop of diffusers' training example, with its EMA and gradient clipping."""
    unet = UNet2DModel(**plan.architecture.model_dump()).to(device)
    average, scheduler = copy.deepcopy(unet), DDPMScheduler(beta_schedule=plan.schedule.beta_schedule)
    optimiser = torch.optim.AdamW(unet.parameters(), 1e-4)

    def step():
        indices = torch.randint(len(dataset), (plan.flags.batch,)).numpy()
        images, labels = (torch.from_numpy(a).to(device) for a in (dataset.images(indices), dataset.labels[indices]))
        noise, timesteps = torch.randn_like(images), torch.randint(1000, (plan.flags.batch,), device=device)
        output = unet(scheduler.add_noise(images, noise, timesteps), timesteps, labels if dataset.classes else None)
        loss = F.mse_loss(output.sample, noise)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimiser.step()
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), unet.parameters(), strict=True):
                kept.lerp_(weight, 0.001)
        loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    device = devices.visible("auto")[0]
    devices.prepare(device)
    with datasets.opened(parser.parse_args().data) as source:
        dataset = datasets.prepare(source, datasets.natural_size(source, 64), source.channels)
    plan = settle_batch(make_plan(Flags(seed=0), dataset, device, None), device, may_lower=True)
    steps = {
        "diffusers": diffusers_step(plan, dataset, device),
        "denoised, uncompiled": Trainer(plan, dataset, device, None).step,
        "denoised": Trainer(plan, dataset, device, None, compiled=True).step,
    }
    seconds = median_seconds(steps, rounds=8)
    for name, taken in seconds.items():
        print(f"{name:22}{plan.flags.batch / taken:7.0f} images/s  {seconds['diffusers'] / taken:.2f}×")


if __name__ == "__main__":
    main()
