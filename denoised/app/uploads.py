"""An edit's picture and mask, brought to the model's size away from the event loop."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from fastapi import Request
from starlette.datastructures import UploadFile

from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.request import EditRequest, Repaint
from denoised.pictures import png, reading
from denoised.pictures.reading import Picture

# Threads of their own, so that large photos neither hold up other requests nor pile up in memory.
_DECODERS = ThreadPoolExecutor(2, "decoder")


class Files(NamedTuple):
    image: BinaryIO
    mask: BinaryIO | None

    def digest(self) -> str:
        return "".join(hashlib.file_digest(file, "sha256").hexdigest() for file in self if file)  # type: ignore[call-overload]


def form_schema() -> dict[str, Any]:
    schema = EditRequest.model_json_schema()
    file = {"type": "string", "format": "binary"}
    properties = {"image": file, "mask": file, **schema["properties"]}
    return {"type": "object", "properties": properties, "required": ["image"], "additionalProperties": False}


@asynccontextmanager
async def form_of(request: Request) -> AsyncIterator[tuple[dict[str, object], Files]]:
    """The request's fields, image and mask. A browser sends what was left blank as empty, which is unset."""
    async with request.form(max_files=4, max_fields=50) as form:
        given = [(name, value) for name, value in form.multi_items() if value != ""]
        given = [(name, v) for name, v in given if not isinstance(v, UploadFile) or v.size or v.filename]
        fields: dict[str, object] = dict(given)
        if len(fields) < len(given):
            raise UserError("a field of the form is given twice; an edit takes one image and one mask")
        image, mask = fields.pop("image", None), fields.pop("mask", None)
        if not isinstance(image, UploadFile) or not isinstance(mask, UploadFile | None):
            raise UserError(
                "the form needs a file named image, and may have one named mask, as in `curl -F image=@photo.png`"
            )
        yield fields, Files(image.file, mask.file if mask else None)


async def prepare(files: Files, repaint: Repaint | None, card: Card) -> tuple[dict[str, bytes], Repaint | None]:
    """The files to store with the job, and which part of the mask they take to be repainted."""
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, _prepare, files, repaint, card)


def _prepare(files: Files, repaint: Repaint | None, card: Card) -> tuple[dict[str, bytes], Repaint | None]:
    (image, mask), size = files, (card.width, card.height)
    picture = _within_range(reading.read(image, "image", size, all_profiles=not card.is_earlier), card)
    inputs = {"source": png.encode(png.quantise(picture.flattened(card.channels), card.bit_depth))}
    if mask is None:
        if repaint:
            raise UserError(f"repaint={repaint!r} needs a mask")
        return inputs, None
    stencil = reading.read(mask, "mask", size, box_filter=True, all_profiles=not card.is_earlier)
    shape = stencil.original_size
    if not any(math.isclose(shape[0] / shape[1], w / h, rel_tol=0.02) for w, h in (picture.original_size, size)):
        raise UserError(
            "mask is {}×{}, which is not the shape of the {}×{} image".format(*shape, *picture.original_size)
        )
    if repaint is None and stencil.transparent:
        raise UserError("mask has transparency, so repaint is needed: 'transparent', 'opaque', 'white' or 'black'")
    repaint = repaint or "white"
    selected = _coverage(stencil, repaint) >= 0.5
    if not selected.any():
        raise UserError(f"mask has no {repaint} part to repaint, once cropped and resized to {size[0]}×{size[1]}")
    return inputs | {"mask": png.encode(png.quantise(selected.astype(np.float32), 8))}, repaint


def _within_range(picture: Picture, card: Card) -> Picture:
    """Deep grey is read on the scale of the model's training data if it is near that, else on the file's own."""
    if not picture.deep:
        return picture
    low, high = picture.colour.min(), picture.colour.max()
    for black, white in filter(None, (card.value_range, (0, 1), (0, 65535))):
        slack = (white - black) / 2  # New data strays past the old extremes, and is clipped.
        if black - slack <= low and high <= white + slack:
            return picture.scaled(black, white)
    raise UserError(f"image has values from {low:g} to {high:g}; scale them to 0 to 1, or to 16 bits")


def _coverage(stencil: Picture, repaint: Repaint) -> np.ndarray:
    stencil = stencil.scaled(0, max(float(stencil.colour.max()), 1))
    brightness = stencil.colour.mean(axis=2, keepdims=True)
    shares = {"white": brightness, "black": 1 - brightness, "opaque": 1}
    return 1 - stencil.alpha if repaint == "transparent" else shares[repaint] * stencil.alpha
