"""The folder of compiled libraries, which several workers may share, kept to a bounded size."""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from denoised.files import cache_dir, discard_drafts

LIMIT_BYTES = 2 * 2**30


@contextmanager
def using(names: Collection[str]) -> Iterator[Path]:
    """Lock the folder and yield it, to add or load the libraries of these names; then prune the others.

    Other workers wait meanwhile, so compile outside it. A loaded library goes on working after its file is pruned.
    """
    folder = cache_dir() / "compiled"
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)  # The folder itself, since a read-only cache can hold no lock file.
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
        _mark_used(folder, names)
        with suppress(OSError):  # A read-only cache does not grow either.
            discard_drafts(folder)  # Drafts are written under the lock, so the writers of these are dead.
            _prune(folder, names)
    finally:
        os.close(lock)


def _mark_used(folder: Path, names: Collection[str]) -> None:
    """In the modification time, since many file systems do not record access."""
    for name in names:
        with suppress(OSError):  # It is yet to be compiled, or the cache is read-only.
            os.utime(folder / name)


def _prune(folder: Path, wanted: Collection[str]) -> None:
    """Delete the least recently used libraries until the rest fit the limit, or only wanted ones are left."""
    libraries = sorted(folder.glob("*.so"), key=lambda path: path.stat().st_mtime)
    excess = sum(path.stat().st_size for path in libraries) - LIMIT_BYTES
    for path in libraries:
        if excess > 0 and path.name not in wanted:
            excess -= path.stat().st_size
            path.unlink()
