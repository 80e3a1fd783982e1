"""Bring an edit's picture and mask to the model's size and scale."""

import math

import numpy as np

from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.request import Repaint
from denoised.pictures import png, reading
from denoised.pictures.reading import Picture, Source


def prepare(
    image: Source, mask: Source | None, repaint: Repaint | None, card: Card
) -> tuple[dict[str, bytes], Repaint | None]:
    """PNGs named "source" and "mask", and which part of the given mask is to be repainted."""
    size = (card.width, card.height)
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
