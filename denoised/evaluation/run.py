"""Evaluate a model on a data set."""

import logging
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from rich.console import Console
from rich.progress import Progress, track
from torch import Tensor

from denoised.data import dataset as datasets
from denoised.data.dataset import Dataset
from denoised.errors import UserError
from denoised.evaluation.distances import Estimate, Features, frechet_distance, kernel_distance
from denoised.evaluation.likelihood import flow_likelihood, variational_bound
from denoised.evaluation.nearest import beside_nearest
from denoised.files import prepare_to_write, write_whole
from denoised.jobs.request import ResolvedRequest
from denoised.model import codec
from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.denoiser import plain
from denoised.model.pipeline import Pipeline, explain_not_finite
from denoised.pictures import png

log = logging.getLogger(__name__)

FEWEST_SAMPLES = 20
_BATCH_PIXELS = 32 * 32 * 32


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


def evaluate(
    pipeline: Pipeline, request: ResolvedRequest, data: Path, images: int, count: int, sheet: Path
) -> Evaluation:
    """Measure the likelihood of `images` pictures, and the quality of `count` samples drawn as `request` says.

    Figures are measured on the test split, if the data has one; neighbours come from the training split.
    """
    model = pipeline.checkpoint
    if model.text_encoder:
        raise UserError("evaluating a text model is not implemented")
    if images and model.autoencoder:
        raise UserError("a latent model gives pictures no likelihood; --images 0 skips it")
    if count:
        if sheet.suffix.lower() != ".png":
            raise UserError(f"--sheet {sheet} must end in .png")
        prepare_to_write(sheet.parent)
    features = Features(pipeline.device) if count else None
    held_out, description = _read(data, "test", model)
    log.info(
        "measuring on the %d pictures in %s; if the model was trained on them, that flatters it",
        len(held_out),
        description,
    )
    if count and min(count, len(held_out)) < FEWEST_SAMPLES:
        raise UserError(f"sample quality needs {FEWEST_SAMPLES} samples and pictures; --samples 0 skips it")
    training = _read(data, "train", model)[0] if features else None  # Now, so that a damaged picture costs no work.
    likelihood = _likelihood(model, held_out, images) if images else None
    if features is None or training is None:
        return Evaluation(likelihood=likelihood, quality=None)

    chosen = _some(held_out, max(count, 1000))
    real = features(torch.from_numpy(held_out.images(chosen)))
    # Classes are drawn in the data's own shares, or a perfect model would be far from unbalanced data.
    has_classes = held_out.classes and set(held_out.classes) <= set(model.classes)
    samples = _draw(pipeline, request, count, _labels(model, held_out, chosen) if has_classes else None)
    drawn = features(samples)
    rows = beside_nearest(samples, training)
    write_whole(sheet, codec.sheet(rows.flatten(0, 1), columns=rows.shape[1]))
    quality = SampleQuality(
        sampler=request.sampler,
        steps=request.steps,
        guidance=request.guidance_scale,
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
        return datasets.prepare(source, (width, height), channels, model.metadata.value_range), source.description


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
        pixels = codec.to_pixels(dataset.images(indices), model.metadata.bit_depth)  # The data may be deeper.
        x0 = torch.from_numpy(png.signed_planes(pixels)).to(model.device)
        labels = _labels(model, dataset, indices)
        batches.append(measure(plain(model.unet), model.schedule, x0, labels, 2**model.metadata.bit_depth, seed=first))
    terms = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return Likelihood(
        method="probability-flow likelihood" if model.schedule.continuous else "variational bound",
        images=len(chosen),
        given_class=bool(dataset.classes),
        bit_depth=model.metadata.bit_depth,
        bits_per_dimension=_mean(torch.stack(list(terms.values())).sum(dim=0)),
        terms={name: _mean(bits) for name, bits in terms.items()} if len(terms) > 1 else {},
    )


def _mean(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan)


def _draw(pipeline: Pipeline, request: ResolvedRequest, count: int, labels: list[int] | None) -> Tensor:
    """The pictures of seeds 0 to `count` − 1, rounded as in their PNGs, with values from −1 to 1."""
    recipe = pipeline.prepare(request, {})
    recipe = pipeline.recipe(recipe.table, recipe.guidance, labels)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("drawing", total=count * len(recipe.table))
        pixels, finite = pipeline.draw(recipe, range(count), progress=partial(bar.advance, task))
    if not all(finite):
        raise UserError(explain_not_finite(finite.index(False), seed=finite.index(False)))
    return torch.from_numpy(png.signed_planes(pixels))
