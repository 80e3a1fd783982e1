"""The one reader of people's pictures, for uploads and training alike."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from denoised.errors import UserError
from denoised.pictures import png, profiles

FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
MAX_PIXELS = 80_000_000
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)

Source = Path | IO[bytes]


class Picture(NamedTuple):
    colour: np.ndarray  # (H, W, 1 or 3) float32: 0 to 1, or the file's own units if `deep`.
    alpha: np.ndarray  # (H, W, 1) float32, 0 to 1.
    deep: bool  # Grey of more than 8 bits, whose range only the caller can know.
    transparent: bool  # Anywhere in the file, cropped parts included.
    original_size: tuple[int, int]  # Upright (width, height).

    def scaled(self, low: float, high: float) -> Picture:
        return self._replace(colour=((self.colour - low) / (high - low)).clip(0, 1), deep=False) if self.deep else self

    def flattened(self, channels: int) -> np.ndarray:
        """(H, W, channels); on white, unless the fourth channel keeps the transparency."""
        colour = self.colour if channels == 4 or self.deep else self.colour * self.alpha + (1 - self.alpha)
        if channels == 1:
            return colour if colour.shape[2] == 1 else (colour @ LUMA)[..., None]
        colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
        return np.dstack([colour, self.alpha]) if channels == 4 else colour


@contextmanager
def opened(source: Source, name: str, all_profiles: bool = True) -> Iterator[Image.Image]:
    """Open the header alone, and report any fault in the file under `name`.

    Format 1 plans and earlier fingerprints read without `all_profiles`: a grey or palette picture loses its
    profile, and a colour one with a profile loses its transparent colour.
    """
    too_large = UserError(f"{name} has more than {MAX_PIXELS // 10**6} megapixels")
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if not all_profiles and "icc_profile" in image.info:
                image.info.pop("transparency" if image.mode in ("RGB", "RGBA", "CMYK") else "icc_profile", None)
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not a picture in a format that is read ({', '.join(FORMATS)})") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name} is truncated or damaged ({error})") from error


def lossless_file(image: Image.Image) -> bytes:
    """A picture in memory as a file that reads as it would: with its depth, transparency, profile and orientation."""
    if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        return png.file_of(image)
    file = io.BytesIO()
    image.save(file, "TIFF", exif=image.getexif())
    return file.getvalue()


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def read(
    source: Source, name: str, size: tuple[int, int], *, box_filter: bool = False, all_profiles: bool = True
) -> Picture:
    """Upright, in sRGB, centre-cropped and resized to (width, height)."""
    resample = Image.Resampling.BOX if box_filter else Image.Resampling.LANCZOS
    with opened(source, name, all_profiles) as image:
        width, height = image.size
        _scale_colour_key(image)
        image.draft(None, (4 * max(size), 4 * max(size)))  # JPEG can skip most of the work for a small result.
        image.load()
        drafted = image.size
        ImageOps.exif_transpose(image, in_place=True)
        original_size = (width, height) if image.size == drafted else (height, width)

        def fit(layer: Image.Image) -> np.ndarray:
            return np.atleast_3d(np.asarray(ImageOps.fit(layer, size, resample), dtype=np.float32))

        if is_deep(image):
            values = profiles.deep_values(image)
            if not np.isfinite(values).all():
                raise UserError(f"{name} holds NaN or infinity")
            visible = np.asarray(image) != image.info.get("transparency", np.nan)
            colour = fit(Image.fromarray(values)).clip(values.min(), values.max())
            deep = png.TEXT_KEY not in image.info  # The service's own pictures span 16 bits, whatever its data did.
            return Picture(
                colour if deep else colour / 65535,
                fit(Image.fromarray(visible).convert("L")) / 255,
                deep,
                not visible.all(),
                original_size,
            )
        layers = profiles.in_srgb(image)
        transparent = layers.mode.endswith("A") and layers.getchannel("A").getextrema() != (255, 255)
        values = fit(layers) / 255
    colour, alpha = (
        np.split(values, [-1], axis=2) if layers.mode.endswith("A") else (values, np.ones_like(values[..., :1]))
    )
    return Picture(colour, alpha, False, transparent, original_size)


def _scale_colour_key(image: Image.Image) -> None:
    """Pillow rescales a PNG's 16-bit colours to 8 bits, but not the colour that it declares transparent."""
    key, packing = image.info.get("transparency"), image.tile[0].args if image.format == "PNG" else None  # type: ignore[attr-defined]
    if key is not None and packing == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
