"""Models trained for seconds on drawings of a disc, as plain diffusers folders; and what counts as a bad picture."""

import numpy as np
import torch
import torch.nn.functional as F

from denoised.data.dataset import Dataset
from denoised.model import checkpoints
from denoised.training.plan import Flags, make_plan
from denoised.training.trainer import Trainer
from tests import models
from tests.pictures import pixels

SIDE, BATCH = 16, 16
CPU = torch.device("cpu")


def discs(channels):
    """A flat, light disc on a flat, dark ground."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[:SIDE, :SIDE]
    drawings = []
    for _ in range(64):
        inside = np.hypot(y - random.uniform(5, 11), x - random.uniform(5, 11)) < random.uniform(3, 5)
        light, dark = random.integers(150, 256, channels), random.integers(0, 100, channels)
        drawings.append(np.where(inside[..., None], light, dark))
    return Dataset(np.array(drawings, np.uint8), np.zeros(64, int), (), None, "")


def train_with_ours(folder, prediction, schedule):
    dataset = discs(1)
    flags = Flags(prediction=prediction, schedule=schedule, width=16, batch=BATCH, seed=0, precision="fp32")
    trainer = Trainer(make_plan(flags, dataset, CPU, None), dataset, CPU, None)
    for _ in range(500):
        trainer.step()
    checkpoints.save(trainer.checkpoint, folder)
    (folder / "denoised.json").unlink()  # It would name a sampler.


def train_with_diffusers(folder, schedule, steps=1200):
    """The loop of diffusers' training example, in colour."""
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    shape = {"sample_size": SIDE, "block_out_channels": (16, 32), "attention_head_dim": None}
    pipeline, dataset = models.pipeline(blocks | shape, {"beta_schedule": schedule}), discs(3)
    optimiser = torch.optim.AdamW(pipeline.unet.parameters())
    pace = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps)
    for _ in range(steps):
        images = torch.from_numpy(dataset.images(torch.randint(len(dataset), (BATCH,)).numpy()))
        noise, timesteps = torch.randn_like(images), torch.randint(1000, (BATCH,))
        output = pipeline.unet(pipeline.scheduler.add_noise(images, noise, timesteps), timesteps).sample
        optimiser.zero_grad()
        F.mse_loss(output, noise).backward()
        torch.nn.utils.clip_grad_norm_(pipeline.unet.parameters(), 1.0)
        optimiser.step()
        pace.step()
    pipeline.save_pretrained(folder)


TRAINERS = {
    "epsilon-linear": lambda folder: train_with_ours(folder, "epsilon", "linear"),
    "epsilon-cosine": lambda folder: train_with_ours(folder, "epsilon", "cosine"),
    "v-linear": lambda folder: train_with_ours(folder, "v", "linear"),
    "v-cosine": lambda folder: train_with_ours(folder, "v", "cosine"),
    "diffusers-linear": lambda folder: train_with_diffusers(folder, "linear"),
    "diffusers-cosine": lambda folder: train_with_diffusers(folder, "squaredcos_cap_v2"),
}


def count_bad(files):
    """How many pictures are noisy (neighbours differ by over 6 levels, in the median), and how many are blank."""
    pictures = np.array([pixels(file) for file in files])
    noisy = np.median(np.abs(np.diff(pictures, axis=2)), axis=(1, 2, 3)) > 6
    blank = pictures.std(axis=(1, 2)).mean(axis=1) < 8
    return int(noisy.sum()), int(blank.sum())
