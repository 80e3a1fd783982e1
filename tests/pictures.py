"""Picture files, made for the occasion."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from denoised.pictures import png


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, kind, **options)
    return file.getvalue()


def quarters(side=64):
    """Red, green, blue and grey: any turn, flip or swap of channels shows."""
    colours = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [128, 128, 128]]], dtype=np.uint8)
    return Image.fromarray(colours.repeat(side // 2, axis=0).repeat(side // 2, axis=1))


def raw_png(width, height, depth, colour_type, rows=b"", **chunks):
    """For what Pillow will not write."""
    parts = {"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(rows), "IEND": b""}
    named = (name.encode() + body for name, body in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(n)}sI", len(n) - 4, n, zlib.crc32(n)) for n in named)


def pixels(file):
    return png.decode(file).astype(int)
