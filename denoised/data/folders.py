"""A folder of pictures, whose sub-folders are classes."""

import logging
import os
import unicodedata
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from denoised.data.source import SPLITS, Size, Source, around_split_word
from denoised.errors import UserError
from denoised.pictures import profiles, reading

log = logging.getLogger(__name__)

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in reading.FORMATS}
_SUFFIXES |= {".heic", ".heif"}  # Not readable, so they are named rather than passed over.


class _Header(NamedTuple):
    size: Size
    grey: bool
    extremes: tuple[float, float] | None


def read_folder(folder: Path, split: str, classes: bool, all_profiles: bool) -> Source:
    folder = _choose_split(folder, split)
    files = _files(folder, split)
    paths = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not paths and (arrays := [path for path in files if path.suffix.lower() in (".npy", ".npz")]):
        raise UserError(f"{folder} holds no pictures; for an array, give the file itself, such as {arrays[0]}")
    if not paths:
        raise UserError(f"{folder} holds no pictures ({', '.join(reading.FORMATS)}) or IDX files")
    if others := sorted(set(files) - set(paths)):
        log.info("files passed over as not pictures: %d, such as %r", len(others), others[0].name)
    labels = _labels(folder, paths) if classes else None
    with ThreadPoolExecutor() as pool:
        headers = list(pool.map(partial(_header, all_profiles=all_profiles), paths))

    value_range = _value_range(paths, headers)

    def read(index: int, size: Size, channels: int) -> np.ndarray:
        picture = reading.read(paths[index], str(paths[index]), size, all_profiles=all_profiles)
        return (picture if value_range else picture.scaled(0, 65535)).flattened(channels)

    channels = 1 if all(header.grey for header in headers) else 3
    sizes = [header.size for header in headers]
    return Source(str(folder), sizes, len(paths), channels, labels, value_range, read)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _sub_folders(folder: Path) -> list[Path]:
    """A training run's own folder is not data, though it holds pictures."""
    inner = (path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name))
    return [path for path in inner if not (path / "training/plan.json").exists()]


def _splits(folders: list[Path]) -> dict[str, Path]:
    """Folders named for a split, or alike but for that word (seg_train, seg_test); a test_tube/ is a class."""
    families: defaultdict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for path in folders:
        before, word, after = around_split_word(path.name)
        if word and any(path.iterdir()):
            families[before, after][word] = path
    found = [family for affixes, family in families.items() if len(family) > 1 or not any(affixes)]
    if len(found) > 1:
        raise UserError(f"{folders[0].parent} holds several sets of splits; give one folder")
    return found[0] if found else {}


def _wanted(splits: dict[str, Path], split: str) -> Path:
    if chosen := next((splits[word] for word in SPLITS[split] if word in splits), None):
        return chosen
    raise UserError(f"{min(splits.values())} looks like a split, not a class, but there is no train/; give one folder")


def _choose_split(folder: Path, split: str) -> Path:
    inner = [path for path in _sub_folders(folder) if any(path.iterdir())]
    loose = any(path.suffix.lower() in _SUFFIXES and not _is_clutter(path.name) for path in folder.iterdir())
    if len(inner) == 1 and not loose:  # The one folder that an archive unpacks to.
        return _choose_split(inner[0], split)
    splits = _splits(inner)
    if list(splits) == ["train"] and len(inner) > 1:  # Beside car/ and bus/ it is a vehicle.
        log.warning("taking %s for a class, as there is no test/ beside it", splits["train"])
    elif splits:
        chosen = _wanted(splits, split)
        log.info("using %s alone: %s are splits, not classes", chosen, ", ".join(sorted(splits)))
        return _choose_split(chosen, split)
    return folder


def _files(folder: Path, split: str) -> list[Path]:
    files, visited, split_within = [], set(), []
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        inner = [path for path in _sub_folders(Path(parent)) if path.resolve() not in visited]
        if len(splits := _splits(inner)) > 1:  # As in cat/train and cat/test.
            inner = [_wanted(splits, split)]
            split_within += inner
        folders[:] = [path.name for path in inner]
        files += [Path(parent, name) for name in names if not _is_clutter(name)]
    if split_within:
        log.info("using one split of each class, such as %s", min(split_within))
    return sorted(files, key=lambda path: _composed(path.as_posix()))


def _labels(folder: Path, paths: list[Path]) -> list[str] | None:
    places = [path.relative_to(folder).parts[:-1] for path in paths]
    if not any(places):
        return None
    if not all(places):
        raise UserError(
            f"{paths[places.index(())]} is in no class folder, while other pictures are;"
            " move it into one, or give --no-classes"
        )
    return [_composed(place[0]) for place in places]


def _composed(name: str) -> str:
    """One spelling of accents, whichever system wrote the name."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _header(path: Path, all_profiles: bool) -> _Header:
    with reading.opened(path, str(path), all_profiles) as image:
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise UserError(f"{path} is a stack of pictures; save them one to a file, or as an .npy array")
        if _loses_depth(image):
            raise UserError(f"{path} is dim 16-bit colour, of which only the top 8 bits are read; give an .npy array")
        turned = image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        size = (image.height, image.width) if turned else image.size
        values = profiles.deep_values(image) if reading.is_deep(image) else None
        extremes = None if values is None else (float(values.min()), float(values.max()))
        return _Header(size, Image.getmodebase(image.mode) == "L", extremes)


def _loses_depth(image: Image.Image) -> bool:
    """Pillow keeps the top byte of 16-bit colour, which is next to nothing of 12-bit data."""
    if reading.is_deep(image) or not any(";16" in str(tile.args) for tile in image.tile):  # type: ignore[attr-defined]
        return False
    return np.asarray(image.convert("RGB")).max() < 64


def _value_range(paths: list[Path], headers: list[_Header]) -> tuple[float, float] | None:
    """One range for a set that is deep throughout. Among 8-bit pictures, a deep one must span 16 bits."""
    extremes = [header.extremes for header in headers if header.extremes]
    if len(extremes) < len(paths):
        for path, header in zip(paths, headers, strict=True):
            if header.extremes and not (header.extremes[0] >= 0 and 2**14 <= header.extremes[1] < 2**16):
                raise UserError(
                    f"{path} has values up to {header.extremes[1]:g} among 8-bit pictures, so its scale is"
                    " unknown; convert one kind to the other"
                )
        return None
    return min(low for low, _ in extremes), max(high for _, high in extremes)
