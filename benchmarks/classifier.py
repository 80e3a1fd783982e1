"""A small classifier of 28×28 grey pictures, which shares nothing with the models that it judges."""

import torch
import torch.nn.functional as F
from torch import nn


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
