"""Where files go, and how they get there whole."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from denoised.errors import UserError


def cache_dir() -> Path:
    """Holds what one machine computes once for a model: compiled networks and calibrations."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DENOISED_CACHE_DIR") or base / "denoised")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a draft beside `path` that takes its place once written, so no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")  # Containers share process ids.
    try:
        yield draft
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def prepare_to_write(folder: Path) -> None:
    """Fail now, rather than after the work whose result is to go there."""
    with _writing_to(folder):
        tempfile.TemporaryFile(dir=folder).close()


def discard_drafts(folder: Path) -> None:
    """Those that a killed process left, in a folder that this one has locked."""
    for draft in folder.rglob(".*.draft"):
        draft.unlink()


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def locked(folder: Path, if_taken: str) -> Iterator[None]:
    """Keep other processes out of a folder, making it if need be. The lock dies with its process."""
    with _writing_to(folder):
        handle = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    with os.fdopen(handle) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{folder} is in use: {if_taken}") from None
        yield


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); choose another folder") from error
