"""Convert pictures to sRGB by their ICC profiles."""

import io

import numpy as np
from PIL import Image, ImageCms

_LEVELS = 256
_SIXTEEN_BIT_SCALE = 65535 / 255


def in_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit picture as L, LA, RGB or RGBA."""
    base = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    mode = base + ("A" if image.has_transparency_data else "")
    plain = image if image.mode == mode else image.convert(mode)
    profile = image.info.get("icc_profile")
    if not profile:
        return plain
    if base == "L":
        curve = _grey_curve(profile)
        converted = None if curve is None else plain.convert(base).point(curve.tolist())
    else:
        converted = _convert(image if image.mode == "CMYK" else plain.convert(base), profile)
    if converted and mode != base:
        converted.putalpha(plain.getchannel("A"))
    return converted or plain


def deep_values(image: Image.Image) -> np.ndarray:
    """Grey of more than 8 bits, in the file's own units."""
    values, profile = np.asarray(image, dtype=np.float32), image.info.get("icc_profile")
    curve = _grey_curve(profile) if profile and image.mode.startswith("I;16") else None
    if curve is None:
        return values
    # One point for each level of the result, or a run of equal levels would flatten the values between them.
    results = np.unique(curve)
    sources = [np.flatnonzero(curve == level).mean() for level in results]
    return (np.interp(values / _SIXTEEN_BIT_SCALE, sources, results) * _SIXTEEN_BIT_SCALE).astype(np.float32)


def _grey_curve(profile: bytes) -> np.ndarray | None:
    """The sRGB level of each grey level. LittleCMS's faster approximation is far off in the shadows."""
    ramp = Image.fromarray(np.arange(_LEVELS, dtype=np.uint8)[None])
    converted = _convert(ramp, profile, ImageCms.Flags.NOOPTIMIZE)
    return np.asarray(converted.convert("L"))[0] if converted else None


def _convert(image: Image.Image, profile: bytes, flags: ImageCms.Flags = ImageCms.Flags.NONE) -> Image.Image | None:
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None  # Viewers, too, ignore a profile that does not fit its picture.
