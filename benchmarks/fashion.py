"""Serve models trained on Fashion-MNIST, and ask an independent classifier what they drew."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from denoised.data import dataset as datasets
from denoised.pictures import png
from tests.deployment import Deployment

PER_CLASS = 30


def read(path, split):
    with datasets.opened(path, split) as source:
        dataset = datasets.prepare(source, (28, 28), 1)
    return torch.from_numpy(dataset.images(slice(None))), torch.from_numpy(dataset.labels)


def train_classifier(images, labels):
    torch.manual_seed(0)
    layers = [layer for a, b in ((1, 16), (16, 32)) for layer in (nn.Conv2d(a, b, 3), nn.MaxPool2d(2), nn.ReLU())]
    classifier = nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    batches = [batch for _ in range(3) for batch in torch.randperm(len(images)).split(128)]
    optimiser = torch.optim.Adam(classifier.to(memory_format=torch.channels_last).parameters())
    pace = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        F.cross_entropy(classifier(images[batch]), labels[batch]).backward()
        optimiser.step()
        pace.step()
    return classifier.requires_grad_(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--sheet", type=Path, default=Path("docs/images/fashion.png"))
    options = parser.parse_args()
    classifier = train_classifier(*read(options.data, "train"))

    def agreement(images, labels):
        return float((classifier(images).argmax(dim=1) == labels).float().mean())

    print(f"real test pictures: {agreement(*read(options.data, 'test')):.1%}")
    shown = []
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        deployment.start_redis()
        deployment.start_worker(*options.models, compile=False)
        client = deployment.start_api().client
        for model in options.models:
            drawn = [client.draw(model=model.name, label=k, n=PER_CLASS, seed=k * PER_CLASS) for k in range(10)]
            pixels = np.array([[png.decode(picture) for picture in pictures] for pictures in drawn])
            images = torch.from_numpy(pixels).flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1
            print(
                f"{model.name}: {agreement(images, torch.arange(10).repeat_interleave(PER_CLASS)):.1%}",
                flush=True,
            )
            shown += [*pixels[:, 0], *pixels[:, 1]]
    options.sheet.write_bytes(png.encode(png.sheet(shown, 10).repeat(2, axis=0).repeat(2, axis=1)))


if __name__ == "__main__":
    main()
