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


def linear_profile(space):
    """An ICC profile, "GRAY" or "RGB " with sRGB's primaries, whose values are proportional to light."""

    def xyz(*numbers):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(number * 2**16) for number in numbers))

    white, straight = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    primaries = {"r": xyz(0.4361, 0.2225, 0.0139), "g": xyz(0.3851, 0.7169, 0.0971), "b": xyz(0.1431, 0.0606, 0.7141)}
    tags = {"wtpt": white, "kTRC": straight}
    if space != "GRAY":
        tags = {"wtpt": white} | {f"{c}XYZ": primaries[c] for c in "rgb"} | {f"{c}TRC": straight for c in "rgb"}
    directory, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, body in tags.items():
        directory += struct.pack(">4sII", name.encode(), offset, len(body))
        offset += len(body)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x", offset, 2 << 24, b"mntr", space.encode(), b"XYZ ", b"acsp", white[8:]
    )
    return header + directory + b"".join(tags.values())


def pixels(file):
    return png.decode(file).astype(int)
