"""PNG files and sheets of them. Pixels are (height, width, channels) arrays of uint8, or uint16 for grey."""

import io
import json
import math
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

TEXT_KEY = "denoised"
TEXT_FORMAT = 1
PREVIEW_SIDE = 1024  # Of the whole sheet.


def image_of(pixels: np.ndarray, record: dict[str, Any] | None = None) -> Image.Image:
    """As Pillow would open their PNG."""
    return with_record(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), record)


def with_record(picture: Image.Image, record: dict[str, Any] | None) -> Image.Image:
    if record:
        picture.info[TEXT_KEY] = json.dumps({"format": TEXT_FORMAT, **record})
    return picture


def encode(pixels: np.ndarray, record: dict[str, Any] | None = None) -> bytes:
    return file_of(image_of(pixels, record))


def file_of(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    write(picture, file)
    return file.getvalue()


def write(picture: Image.Image, file: IO[bytes]) -> None:
    """With the picture's record, profile and orientation."""
    # On photographs, searching for repeats takes longer and saves nothing over run lengths.
    picture.save(file, "PNG", pnginfo=_text_of(picture), exif=picture.info.get("exif"), compress_type=zlib.Z_RLE)


def saving_record(picture: Image.Image) -> Image.Image:
    """Make the picture's own `save` write its record into a PNG."""
    picture.encoderinfo = {"pnginfo": _text_of(picture)}
    return picture


def _text_of(picture: Image.Image) -> PngImagePlugin.PngInfo:
    text = PngImagePlugin.PngInfo()
    if TEXT_KEY in picture.info:
        text.add_text(TEXT_KEY, picture.info[TEXT_KEY])
    return text


def opened(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png), formats=["PNG"])


def decode(png: bytes) -> np.ndarray:
    return np.atleast_3d(np.array(opened(png)))


def provenance(png: bytes) -> dict[str, Any]:
    return json.loads(opened(png).info[TEXT_KEY])


def columns_for(pictures: int) -> int:
    return math.ceil(math.sqrt(pictures))


def preview_size(width: int, height: int, pictures: int) -> tuple[int, int]:
    """Of each picture on the preview of a job with that many."""
    scale = min(PREVIEW_SIDE / (max(width, height) * columns_for(pictures)), 1)
    return max(int(width * scale), 1), max(int(height * scale), 1)


def shrunk_for_preview(picture: Image.Image, pictures: int) -> Image.Image:
    return picture.resize(preview_size(*picture.size, pictures), Image.Resampling.BOX)


def sheet(pictures: Sequence[np.ndarray], columns: int | None = None) -> np.ndarray:
    """Rows of pictures with no gaps, as nearly square as their number allows; spare cells are white."""
    columns = columns or columns_for(len(pictures))
    white = np.full_like(pictures[0], np.iinfo(pictures[0].dtype).max)
    cells = [*pictures, *[white] * (-len(pictures) % columns)]
    return np.vstack([np.hstack(cells[first : first + columns]) for first in range(0, len(cells), columns)])


def quantise(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Map 0 to 1 onto pixel values."""
    return (values.clip(0, 1) * (2**bit_depth - 1)).round().astype(f"uint{bit_depth}")


def signed_planes(pixels: np.ndarray) -> np.ndarray:
    """(N, H, W, C) pixels as (N, C, H, W) from −1 to 1, which is how networks see pictures."""
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / (np.iinfo(pixels.dtype).max / 2) - 1
