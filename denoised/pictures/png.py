"""PNG files and sheets of them. Pixels are (height, width, channels) arrays of uint8, or uint16 for grey."""

import io
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

TEXT_KEY = "denoised"
TEXT_FORMAT = 1


def encode(pixels: np.ndarray, provenance: dict[str, Any] | None = None) -> bytes:
    text = PngImagePlugin.PngInfo()
    if provenance:
        text.add_text(TEXT_KEY, json.dumps({"format": TEXT_FORMAT, **provenance}))
    file = io.BytesIO()
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    # On photographs, searching for repeats takes longer and saves nothing over run lengths.
    picture.save(file, "PNG", pnginfo=text, compress_type=zlib.Z_RLE)
    return file.getvalue()


def decode(png: bytes) -> np.ndarray:
    return np.atleast_3d(np.array(Image.open(io.BytesIO(png), formats=["PNG"])))


def provenance(png: bytes) -> dict[str, Any]:
    return json.loads(Image.open(io.BytesIO(png), formats=["PNG"]).info[TEXT_KEY])


def sheet(pictures: Sequence[np.ndarray], columns: int | None = None) -> np.ndarray:
    """Rows of pictures with no gaps, as nearly square as their number allows; spare cells are white."""
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    white = np.full_like(pictures[0], np.iinfo(pictures[0].dtype).max)
    cells = [*pictures, *[white] * (-len(pictures) % columns)]
    return np.vstack([np.hstack(cells[first : first + columns]) for first in range(0, len(cells), columns)])


def quantise(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Map 0 to 1 onto pixel values."""
    return (values.clip(0, 1) * (2**bit_depth - 1)).round().astype(f"uint{bit_depth}")
