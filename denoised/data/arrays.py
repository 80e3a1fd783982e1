"""Pictures in .npy, .npz and IDX files, mapped from disk rather than read into memory."""

import gzip
import logging
import re
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from denoised.data.source import SPLITS, Size, Source, around_split_word
from denoised.errors import UserError
from denoised.pictures.reading import Picture

log = logging.getLogger(__name__)

_IDX_IMAGES = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$")
_LABEL_NAME = re.compile(r"label|class|target|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find_idx(folder: Path, split: str) -> Path | None:
    files = {path.name.removesuffix(".gz"): path for path in folder.iterdir() if _IDX_IMAGES.search(path.name)}
    files = {name: path for name, path in files.items() if path.is_file() and not name.startswith(".")}
    return files[_pick(sorted(files), split, folder)] if files else None


def read_arrays(path: Path, split: str, classes: bool, scratch: Path) -> Source:
    try:
        if path.suffix.lower() == ".npy":
            images, labels = np.load(path, mmap_mode="r"), None
        elif path.suffix.lower() == ".npz":
            images, labels = _read_npz(path, split, classes, scratch)
        else:
            images, labels = _read_idx(path, scratch), _idx_labels(path, scratch) if classes else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole .npy, .npz or IDX file of numbers ({error})") from error
    images = _channels_last(images, path)
    if labels is not None and labels.size != len(images):
        raise UserError(f"{path} has {len(images)} pictures but {labels.size} labels")
    value_range = _value_range(images, path)

    def read(index: int, size: Size, channels: int) -> np.ndarray:
        values = images[index].astype(np.float32) / (1 if value_range else 255)
        if values.shape[1::-1] != size:
            planes = (Image.fromarray(plane) for plane in values.transpose(2, 0, 1))
            values = np.dstack([np.asarray(ImageOps.fit(plane, size, Image.Resampling.LANCZOS)) for plane in planes])
        if values.shape[2] == channels:
            return values
        alpha = values[..., 3:] if values.shape[2] == 4 else np.ones_like(values[..., :1])
        return Picture(values[..., :3], alpha, bool(value_range), False, size).flattened(channels)

    count, height, width, channels = images.shape
    listed = None if labels is None else labels.reshape(-1).tolist()
    return Source(str(path), [(width, height)], count, channels, listed, value_range, read)


def _pick(names: list[str], split: str, place: Path) -> str:
    for candidates in (names, *([name for name in names if word in name.lower()] for word in SPLITS[split])):
        if len(candidates) == 1:
            return candidates[0]
    raise UserError(f"{place} must hold one set of pictures, but has {', '.join(names) or 'none'}")


def _read_npz(path: Path, split: str, classes: bool, scratch: Path) -> tuple[np.ndarray, np.ndarray | None]:
    arrays, unreadable = {}, []
    with zipfile.ZipFile(path) as archive:
        for i, name in enumerate(archive.namelist()):
            try:
                arrays[name] = np.load(_unpack(archive.open(name), scratch / f"{i}.npy"), mmap_mode="r")
            except ValueError:  # Python objects, which only pickle could read.
                unreadable.append(name)
    chosen = _pick([name for name, array in arrays.items() if array.ndim >= 3], split, path)
    images = arrays[chosen]
    fitting = [name for name, array in arrays.items() if array.shape[:1] == (len(images),) and array.ndim <= 2]
    labelled = _find_labels([*fitting, *unreadable], chosen, path) if classes else None
    if labelled in unreadable:
        raise UserError(f"{labelled!r} in {path} holds Python objects; save it with .astype(str), or give --no-classes")
    log.info("pictures from %r, labels from %r", chosen, labelled)
    return images, _as_labels(arrays[labelled], labelled, path) if labelled else None


def _find_labels(names: list[str], pictures: str, path: Path) -> str | None:
    """Never those of another split; among several arrays, the one that is named as labels are."""
    names = [name for name in names if around_split_word(name)[1] in ("", around_split_word(pictures)[1])]
    names = [name for name in names if _LABEL_NAME.search(name)] or names
    if len(names) > 1:
        raise UserError(f"any of {', '.join(names)} in {path} could be the labels; keep one, or give --no-classes")
    return names[0] if names else None


def _as_labels(array: np.ndarray, name: str, path: Path) -> np.ndarray:
    if array.size > len(array) and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        return array.argmax(axis=1)
    is_measurement = array.dtype.kind == "f" and (array % 1 != 0).any()
    is_identifier = not _LABEL_NAME.search(name) and len(np.unique(array)) > max(len(array) // 2, 2)
    if array.size > len(array) or is_measurement or is_identifier:
        raise UserError(f"{name!r} in {path} does not look like one class for each picture; give --no-classes")
    return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array


def _read_idx(path: Path, scratch: Path) -> np.ndarray:
    if path.suffix == ".gz":
        path = _unpack(gzip.open(path), scratch / path.stem)  # noqa: SIM115
    with path.open("rb") as file:
        *zeros, kind, dimensions = file.read(4)
        if zeros != [0, 0] or kind not in _IDX_TYPES:
            raise UserError(f"{path.name} is not an .npy, .npz or IDX file; give pictures as a folder, unpacked")
        shape = tuple(np.frombuffer(file.read(4 * dimensions), ">u4").tolist())
    return np.memmap(path, _IDX_TYPES[kind], "r", 4 + 4 * dimensions, shape)


def _idx_labels(images: Path, scratch: Path) -> np.ndarray | None:
    name = re.sub(r"images([-.])idx\d", r"labels\1idx1", images.name.removesuffix(".gz"))
    beside = [path for path in (images.with_name(name), images.with_name(name + ".gz")) if path.exists()]
    return _read_idx(beside[0], scratch) if beside and "labels" in name else None


def _unpack(packed: IO[bytes] | gzip.GzipFile, path: Path) -> Path:
    with packed, path.open("wb") as file:
        shutil.copyfileobj(packed, file)
    return path


def _channels_last(images: np.ndarray, path: Path) -> np.ndarray:
    if images.size and images.dtype.kind in "buif":
        if images.ndim == 3 and images.shape[2] > 4:
            return images[..., None]
        if images.ndim == 4 and (images.shape[1] in (1, 3, 4)) != (images.shape[3] in (1, 3, 4)):
            return images if images.shape[3] in (1, 3, 4) else images.transpose(0, 2, 3, 1)
    raise UserError(
        f"{path} holds {images.dtype} of shape {images.shape};"
        " pictures are numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W), with C of 1, 3 or 4"
    )


def _value_range(images: np.ndarray, path: Path) -> tuple[float, float] | None:
    """Whole numbers that fit a byte are 8-bit pictures, however they are stored; 0 and 1 alone are not."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{path} holds NaN or infinity")
    return None if images.dtype.kind in "ui" and low >= 0 and 1 < high <= 255 else (low, high)
