"""A data set at one size, decoded once into a file that is paged in as needed."""

import hashlib
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from denoised.data import arrays, folders
from denoised.data.source import Size, Source
from denoised.errors import UserError
from denoised.files import cache_dir
from denoised.pictures.png import quantise, signed_planes

MOST_CLASSES = 10_000
_CHUNK = 256


@dataclass(frozen=True)
class Dataset:
    pixels: np.ndarray  # (N, H, W, C), uint8 or uint16.
    labels: np.ndarray  # (N,) indices into `classes`; zeros if there are none.
    classes: tuple[str, ...]
    value_range: tuple[float, float] | None
    digest: str

    def __len__(self) -> int:
        return len(self.pixels)

    def images(self, indices: np.ndarray | slice) -> np.ndarray:
        """(n, C, H, W) in −1 to 1."""
        return signed_planes(self.pixels[indices])


@contextmanager
def opened(path: Path, split: str = "train", classes: bool = True, all_profiles: bool = True) -> Iterator[Source]:
    """Where the data has splits, `split` is used, or else the training one."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
        file = arrays.find_idx(path, split) if path.is_dir() else path
        yield (
            arrays.read_arrays(file, split, classes, Path(scratch))
            if file
            else folders.read_folder(path, split, classes, all_profiles)
        )


def natural_size(source: Source, largest: int) -> Size:
    """The pictures' own size if they share a small one, else a square; in multiples of four."""
    width, height = source.sizes[0]
    if len(set(source.sizes)) > 1 or max(width, height) > largest:
        width = height = min(statistics.median_low(min(size) for size in source.sizes), largest)
    return max(width // 4 * 4, 8), max(height // 4 * 4, 8)


def prepare(source: Source, size: Size, channels: int, value_range: tuple[float, float] | None = None) -> Dataset:
    """Every picture is decoded here, so a damaged one is named before any work starts.

    `value_range` is a model's, which deep data is read in rather than in its own.
    """
    value_range = source.value_range and (value_range or source.value_range)
    low, high = value_range or (0, 1)
    borrowed = value_range != source.value_range
    if not low < high:
        raise UserError(f"the values in {source.description} run from {low:g} to {high:g}; there is nothing to learn")
    bit_depth = 16 if value_range else 8
    classes, labels = _classes(source)

    def decode(first: int) -> int:
        """Returns how many values lie well outside the range."""
        strays = 0
        for index in range(first, min(first + _CHUNK, source.count)):
            values = (source.read(index, size, channels) - low) / (high - low)
            pixels[index] = quantise(values, bit_depth)
            strays += int(np.count_nonzero(abs(values - 0.5) > 0.52)) if borrowed else 0
        return strays

    with tempfile.TemporaryFile(dir=cache_dir()) as file:  # The mapping outlives it, and nothing is left behind.
        needed = source.count * size[0] * size[1] * channels * bit_depth // 8
        try:
            os.posix_fallocate(file.fileno(), 0, needed)  # A disk that fills under a mapping kills without a word.
        except OSError as error:
            raise UserError(
                f"the decoded data needs {needed / 1e9:.1f} GB ({error.strerror});"
                " point DENOISED_CACHE_DIR at a larger disk"
            ) from error
        pixels = np.asarray(np.memmap(file, f"uint{bit_depth}", "r+", shape=(source.count, *size[::-1], channels)))
    pool, chunks = ThreadPoolExecutor(), range(0, source.count, _CHUNK)
    try:
        bar = track(pool.map(decode, chunks), "reading", len(chunks), console=Console(stderr=True), transient=True)
        strays = sum(bar)
    finally:
        pool.shutdown(cancel_futures=True)
    if source.value_range and (strays > pixels.size / 10 or np.ptp(source.value_range) < (high - low) / 50):
        raise UserError(
            "the values in {} run from {:g} to {:g},".format(source.description, *source.value_range)
            + f" but the model's run from {low:g} to {high:g}; bring them to its scale"
        )
    digest = hashlib.sha256(pixels.data)
    digest.update(repr(classes).encode() + labels.tobytes())
    return Dataset(pixels, labels, classes, value_range, digest.hexdigest()[:16])


def _classes(source: Source) -> tuple[tuple[str, ...], np.ndarray]:
    if source.labels is None:
        return (), np.zeros(source.count, dtype=np.int64)
    values, labels = np.unique(np.asarray(source.labels), return_inverse=True)
    if len(values) > MOST_CLASSES:
        raise UserError(f"{source.description} has {len(values):,} different labels; give --no-classes")
    names = [f"{value:g}" if values.dtype.kind == "f" else str(value) for value in values]
    return tuple(names), labels.astype(np.int64)
