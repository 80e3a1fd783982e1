"""From DENOISED_RESULTS_URL to a store."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from denoised.errors import UserError
from denoised.jobs.place import REDIS_STORE
from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable
from denoised.results.folder_store import ID_FILE, FolderStore
from denoised.results.store import Store
lazy from denoised.results.s3_store import S3Store  # obstore starts threads, and takes memory.


class Bucket(NamedTuple):
    name: str
    prefix: str


def open_store(connection: Connection) -> Store | None:
    """None for Redis."""
    location = parse_url(connection.settings.results_url)
    if isinstance(location, Bucket):
        store = S3Store(*location)
        store.check()
        return store
    return _open_folder(location, connection) if location else None


def parse_url(url: str | None) -> Path | Bucket | None:
    """The URL is never quoted in a message, since people put passwords into URLs."""
    url = (url or REDIS_STORE).strip()
    if url.lower() == REDIS_STORE:
        return None
    if url.startswith(("/", "./", "../", "~")):
        return Path(url).expanduser().absolute()
    with suppress(ValueError):
        parts = urlsplit(url, allow_fragments=False)
        if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
            return Path(unquote(parts.path))
        if parts.scheme == "s3" and re.fullmatch(r"[\w.-]+", parts.netloc) and not parts.query:
            return Bucket(parts.netloc, parts.path.strip("/"))
    raise UserError(
        "DENOISED_RESULTS_URL must be file:///an/absolute/path, s3://bucket/prefix or the word redis;"
        " S3's keys and endpoint go in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
    )


def _open_folder(folder: Path, connection: Connection) -> FolderStore:
    """A new store is not begun where a volume has come off: its results would be hidden when the volume came back."""
    with suppress(Unreachable, OSError):
        if connection.run("folder", path=str(folder)) and not (folder / ID_FILE).exists():
            anew = f"mkdir -p {shlex.quote(str(folder))} && touch {shlex.quote(str(folder / ID_FILE))}"
            raise UserError(
                f"{folder} is not the folder that holds this service's results; mount or share that one,"
                f" or if they are gone for good, run `{anew}`"
            )
    store = FolderStore(folder)
    with suppress(Unreachable):
        connection.run("folder", path=str(folder), is_opened=True)
    return store
