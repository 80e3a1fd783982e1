"""Evaluate a model on a data set."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from rich.console import Console
from rich.progress import track
from torch import Tensor

from denoised.data import dataset as datasets
from denoised.data.dataset import Dataset
from denoised.errors import UserError
from denoised.evaluation.distances import Estimate, Features, frechet_distance, kernel_distance
from denoised.evaluation.likelihood import flow_likelihood, variational_bound
from denoised.evaluation.nearest import beside_nearest
from denoised.files import prepare_to_write, write_whole
from denoised.model import drawing
from denoised.model.checkpoint import Checkpoint
from denoised.model.network import Network
from denoised.model.quality import levels
from denoised.model.table import Table

log = logging.getLogger(__name__)

FEWEST_SAMPLES = 20
_BATCH_PIXELS = 32 * 32 * 32


@dataclass(frozen=True)
class Sampling:
    count: int
    sampler: str
    table: Table
    guidance: float


class Likelihood(BaseModel):
    method: str
    images: int
    given_class: bool
    bit_depth: int
    bits_per_dimension: Estimate
    terms: dict[str, Estimate]


class SampleQuality(BaseModel):
    sampler: str
    steps: int
    guidance: float
    samples: int
    real_pictures: int
    dinov2_kid: Estimate
    dinov2_frechet: float
    sheet: Path


class Evaluation(BaseModel):
    likelihood: Likelihood | None
    quality: SampleQuality | None


def evaluate(network: Network, data: Path, images: int, sampling: Sampling, sheet: Path) -> Evaluation:
    """Figures are measured on the test split, if the data has one; neighbours come from the training split."""
    model = network.checkpoint
    if sampling.count:
        if sheet.suffix.lower() != ".png":
            raise UserError(f"--sheet {sheet} must end in .png")
        prepare_to_write(sheet.parent)
    features = Features(network.device) if sampling.count else None
    held_out, description = _read(data, "test", model)
    log.info(
        "measuring on the %d pictures in %s; if the model was trained on them, that flatters it",
        len(held_out),
        description,
    )
    if sampling.count and min(sampling.count, len(held_out)) < FEWEST_SAMPLES:
        raise UserError(f"sample quality needs {FEWEST_SAMPLES} samples and pictures; --samples 0 skips it")
    training = _read(data, "train", model)[0] if features else None  # Now, so that a damaged picture costs no work.
    likelihood = _likelihood(model, held_out, images) if images else None
    if features is None or training is None:
        return Evaluation(likelihood=likelihood, quality=None)

    chosen = _some(held_out, max(sampling.count, 1000))
    real = features(torch.from_numpy(held_out.images(chosen)))
    # Classes are drawn in the data's own shares, or a perfect model would be far from unbalanced data.
    has_classes = held_out.classes and set(held_out.classes) <= set(model.classes)
    samples = _draw(network, sampling, _labels(model, held_out, chosen) if has_classes else None)
    drawn = features(samples)
    rows = beside_nearest(samples, training)
    write_whole(sheet, drawing.sheet(rows.flatten(0, 1), columns=rows.shape[1]))
    quality = SampleQuality(
        sampler=sampling.sampler,
        steps=len(sampling.table),
        guidance=sampling.guidance,
        samples=len(drawn),
        real_pictures=len(real),
        dinov2_kid=kernel_distance(drawn, real),
        dinov2_frechet=frechet_distance(drawn, real),
        sheet=sheet,
    )
    return Evaluation(likelihood=likelihood, quality=quality)


def _read(data: Path, split: str, model: Checkpoint) -> tuple[Dataset, str]:
    channels, height, width = model.shape
    with datasets.opened(data, split, classes=bool(model.classes)) as source:
        return datasets.prepare(source, (width, height), channels, model.notes.value_range), source.description


def _some(dataset: Dataset, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(dataset))[:count]


def _labels(model: Checkpoint, dataset: Dataset, indices: np.ndarray) -> list[int]:
    if not dataset.classes and (model.null_label is not None or not model.classes):
        return [model.null_label or 0] * len(indices)
    if not dataset.classes or not set(dataset.classes) <= set(model.classes):
        raise UserError(
            f"the likelihood needs data in the model's classes, {list(model.classes)!r:.200}; --images 0 skips it"
        )
    return [model.classes.index(dataset.classes[label]) for label in dataset.labels[indices]]


def _likelihood(model: Checkpoint, dataset: Dataset, count: int) -> Likelihood:
    """In fp32, since the lowest noise levels are finer than reduced precision."""
    measure = flow_likelihood if model.schedule.continuous else variational_bound
    chosen, size = _some(dataset, count), max(_BATCH_PIXELS // math.prod(model.shape[1:]), 1)
    batches = []
    for first in track(range(0, len(chosen), size), "likelihood", console=Console(stderr=True), transient=True):
        indices = chosen[first : first + size]
        x0 = torch.from_numpy(dataset.images(indices)).to(model.unet.conv_in.weight.device)
        x0 = _as_served(model, x0)
        labels = _labels(model, dataset, indices)
        batches.append(
            measure(drawing.plain(model.unet), model.schedule, x0, labels, 2**model.notes.bit_depth, seed=first)
        )
    terms = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return Likelihood(
        method="probability-flow likelihood" if model.schedule.continuous else "variational bound",
        images=len(chosen),
        given_class=bool(dataset.classes),
        bit_depth=model.notes.bit_depth,
        bits_per_dimension=_mean(torch.stack(list(terms.values())).sum(dim=0)),
        terms={name: _mean(bits) for name, bits in terms.items()} if len(terms) > 1 else {},
    )


def _mean(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan)


def _draw(network: Network, sampling: Sampling, labels: list[int] | None) -> Tensor:
    model, batches = network.checkpoint, []
    for first in track(
        range(0, sampling.count, network.batch), "drawing", console=Console(stderr=True), transient=True
    ):
        seeds = range(first, min(first + network.batch, sampling.count))
        rows = drawing.start(model, sampling.table, seeds, sampling.guidance)
        if labels:
            rows = [row._replace(label=labels[seed % len(labels)]) for seed, row in zip(seeds, rows, strict=True)]
        batches.append(drawing.finish(network, rows, network.batch).cpu())
    return _as_served(model, torch.cat(batches))


def _as_served(model: Checkpoint, images: Tensor) -> Tensor:
    """Rounded to the pixel values of the model's PNGs."""
    return levels(images, model.notes.bit_depth) / (2**model.notes.bit_depth - 1) * 2 - 1
