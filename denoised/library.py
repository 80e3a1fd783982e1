"""Draw in this process, with no server: the service's own checks, pipeline and pixels."""

import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from denoised.errors import UserError
from denoised.jobs import edit_inputs
from denoised.jobs.card import Card
from denoised.jobs.request import EditRequest, GenerateRequest, ResolvedRequest
from denoised.jobs.resolving import at_size, choose_card, resolve
from denoised.jobs.validation import validate
from denoised.model.cards import cards_of
from denoised.model.codec import Decoded
from denoised.model.loading import load_pipeline
from denoised.model.pipeline import Pipeline, explain_not_finite
from denoised.model.sampling.row import Recipe, estimates_of, states_of
from denoised.model.sampling.samplers import FLOW_SAMPLER, follows_flow
from denoised.pictures import png, reading
from denoised.settings import DEFAULT_MODEL, parse_model, read_settings

PROGRESS_AFTER_SECONDS = 2

PictureLike = Image.Image | str | os.PathLike[str] | bytes | IO[bytes]
Noise = Tensor | np.ndarray


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> Model:
    """Load a folder, or a Hub id with an optional `@revision`. The options default to a worker's settings."""
    settings = read_settings(device=device and str(device), precision=precision, compile=compile)
    spec = parse_model(os.fspath(model))
    return Model(spec.name, load_pipeline(spec.source, settings))


class Withheld(UserError):
    """The model's safety checker objects to some pictures. `images` has the others, and None for those."""

    def __init__(self, images: list[Image.Image | None]) -> None:
        self.images = images
        count = sum(image is None for image in images)
        super().__init__(f"the model's safety checker has withheld {count} of {len(images)} pictures")


class _Work(NamedTuple):
    request: ResolvedRequest
    recipe: Recipe
    seeds: list[int]
    noise: Tensor | None

    def progress_bar(self) -> tqdm:
        steps = self.request.n * len(self.recipe.table)
        return tqdm(total=steps, desc="drawing", unit="step", delay=PROGRESS_AFTER_SECONDS, leave=False)


class Model:
    """`fields` are those of a request to the service, such as `n`, `seed`, `label`, `sampler` and `steps`."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self._pipeline, self._cards = pipeline, cards_of(name, pipeline)

    def __repr__(self) -> str:
        card, pipeline = self.card, self._pipeline
        return f"<denoised.Model {card.name!r}: {card.width}×{card.height}, {pipeline.precision} on {pipeline.device}>"

    @property
    def card(self) -> Card:
        """Its size, classes, samplers and defaults, as `GET /v1/models` gives them."""
        return self._cards[0]

    @property
    def noise_shape(self) -> tuple[int, int, int]:
        """Of one image's starting noise, at the model's own size."""
        return self._pipeline.codec.state_shape

    def generate(self, prompt: str | None = None, *, noise: Noise | None = None, **fields: Any) -> list[Image.Image]:
        """New pictures. `noise`, (n, *noise_shape) of unit variance, replaces the seeds' starting noise."""
        return self._draw(self._prepare(fields | {"prompt": prompt}, noise=noise))

    def edit(self, image: PictureLike, mask: PictureLike | None = None, **fields: Any) -> list[Image.Image]:
        """Variations of `image`; with a `mask`, only the part of it that is white is repainted."""
        if image is None:
            raise UserError("an edit needs an image")
        return self._draw(self._prepare(fields, image, mask))

    def trajectory(
        self,
        image: PictureLike | None = None,
        mask: PictureLike | None = None,
        *,
        noise: Noise | None = None,
        **fields: Any,
    ) -> Iterator[list[Image.Image]]:
        """Each picture as the network estimates it after each step. The last are what `generate` or `edit` gives."""
        return self._follow(self._prepare(fields, image, mask, noise))  # Prepared now, so that errors come now.

    def _prepare(
        self,
        fields: dict[str, Any],
        image: PictureLike | None = None,
        mask: PictureLike | None = None,
        noise: Noise | None = None,
    ) -> _Work:
        if image is None and mask is not None:
            raise UserError("a mask needs an image")
        asked = validate(GenerateRequest if image is None else EditRequest, fields)
        card, inputs = choose_card(self._cards, asked, None), dict[str, bytes]()
        sized = at_size(card, asked)
        start = None if noise is None else self._checked_noise(noise, sized)
        if start is not None:
            if asked.n not in (None, len(start)):
                raise UserError(f"n={asked.n}, but noise is for {len(start)} images; leave n out")
            asked = validate(type(asked), fields | {"n": len(start)})
        if image is not None and isinstance(asked, EditRequest):
            mask_file = None if mask is None else _as_file(mask, "mask")
            inputs, asked.repaint = edit_inputs.prepare(_as_file(image, "image"), mask_file, asked.repaint, sized)
        if start is not None and asked.seed is None:
            return self._from_noise_alone(asked, card, inputs, start)
        request = resolve(asked, card)
        seeds = [request.seed_of(index) for index in range(request.n)]
        return _Work(request, self._pipeline.prepare(request, inputs), seeds, start)

    def _from_noise_alone(self, asked: GenerateRequest, card: Card, inputs: dict[str, bytes], noise: Tensor) -> _Work:
        """So that a picture depends on nothing but its own noise, and if possible smoothly."""
        request = resolve(asked, card)
        if not (asked.sampler or asked.eta or follows_flow(request.sampler)) and FLOW_SAMPLER in card.samplers:
            request = resolve(asked.model_copy(update={"sampler": FLOW_SAMPLER}), card)
        recipe = self._pipeline.prepare(request, inputs)
        seeds = [zlib.crc32(each.numpy().tobytes()) for each in noise]  # For a sampler that adds further noise.
        return _Work(request, replace(recipe, conditions=recipe.conditions[:1]), seeds, noise)

    def _checked_noise(self, noise: Noise, sized: Card) -> Tensor:
        stride = self._pipeline.checkpoint.stride
        shape = (self.noise_shape[0], sized.height // stride, sized.width // stride)
        if not isinstance(noise, Tensor | np.ndarray):
            raise UserError(f"noise must be a tensor or an array, not {type(noise).__name__}")
        given = torch.from_numpy(noise.copy()) if isinstance(noise, np.ndarray) else noise.detach()
        tensor = given.cpu().float().contiguous().clone()  # The caller may change theirs during a trajectory.
        if tensor.shape[-3:] != shape or tensor.dim() > 4:
            wanted = ", ".join(map(str, shape))
            raise UserError(f"noise has the shape {tuple(tensor.shape)}, and must have (n, {wanted})")
        if not tensor.isfinite().all():
            raise UserError("noise holds NaN or infinity")
        return tensor.view(-1, *shape)

    def _draw(self, work: _Work) -> list[Image.Image]:
        with work.progress_bar() as bar:
            return self._images(work, self._pipeline.draw(work.recipe, work.seeds, work.noise, bar.update))

    def _follow(self, work: _Work) -> Iterator[list[Image.Image]]:
        pipeline = self._pipeline
        rows = pipeline.begin(work.recipe, work.seeds, work.noise)
        with work.progress_bar() as bar:
            for stepped in pipeline.trajectory(rows, bar.update):
                rows = stepped
                if not rows[0].done:
                    estimates = pipeline.codec.preview(estimates_of(rows))
                    yield [png.image_of(pixels) for pixels in estimates]
        yield self._images(work, pipeline.decode(states_of(rows), work.recipe))

    def _images(self, work: _Work, decoded: Decoded) -> list[Image.Image]:
        """Each with the record that its PNG would have, unless the caller's noise means that none can be true."""
        if not all(decoded.finite):
            index = decoded.finite.index(False)
            raise UserError(explain_not_finite(index, work.seeds[index]))
        records = work.request.records(range(work.request.n), self._pipeline.precision, self._pipeline.device.type)
        images = [
            png.saving_record(png.image_of(pixels, record)) if work.noise is None else png.image_of(pixels)
            for pixels, record in zip(decoded.pixels, records, strict=True)
        ]
        withheld = [self._pipeline.withholds(pixels) for pixels in decoded.pixels]
        if any(withheld):
            raise Withheld([None if hidden else image for image, hidden in zip(images, withheld, strict=True)])
        return images


def _as_file(picture: PictureLike, name: str) -> reading.Source:
    """So that every picture goes through the reader that uploads do."""
    if isinstance(picture, Image.Image):
        return io.BytesIO(reading.lossless_file(picture))
    if isinstance(picture, bytes):
        return io.BytesIO(picture)
    if isinstance(picture, str | os.PathLike):
        if not (path := Path(picture).expanduser()).is_file():
            raise UserError(f"{name}={os.fspath(picture)!r} is not a file")
        return path
    if not hasattr(picture, "read"):
        raise UserError(f"{name} must be a PIL image, a path, bytes or an open file, not {type(picture).__name__}")
    return picture
