"""Objects as files in one folder. obstore is not used here, since it does not sync what it writes."""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from denoised.errors import UserError
from denoised.results.store import StoreFull, StoreUnavailable

ID_FILE = ".store-id"
# Left free for Redis, whose file is often on the same disk: a tenth of the disk, up to this.
MOST_HEADROOM_BYTES = 2 * 2**30


class FolderStore:
    default_budget: int | None = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if folder.is_file():
            raise UserError(f"cannot keep results in {folder}: it is a file; change DENOISED_RESULTS_URL")
        try:
            self.id = _identify(folder)
        except OSError as error:
            raise UserError(
                f"cannot keep results in {folder} ({error.strerror}); mend that, or change DENOISED_RESULTS_URL"
            ) from error

    def put(self, name: str, contents: bytes) -> None:
        """No reader knows the name until it is committed, so the file needs no draft."""
        if len(contents) > self.room():
            raise StoreFull(f"the disk of {self._folder} is full")
        path = self._folder / name
        with self._reaching():
            try:
                with path.open("xb") as file:
                    file.write(contents)
                    file.flush()
                    os.fsync(file.fileno())
                _sync_folder(self._folder)
            except OSError:
                path.unlink(missing_ok=True)
                raise

    def get(self, name: str, start: int, length: int) -> bytes:
        with self._reaching(), suppress(FileNotFoundError), (self._folder / name).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, start)
        self._check_mounted()
        return b""

    def delete(self, names: Sequence[str]) -> None:
        self._check_mounted()
        with self._reaching():
            for name in names:
                (self._folder / name).unlink(missing_ok=True)

    def names(self) -> Iterator[str]:
        with self._reaching(), os.scandir(self._folder) as entries:
            yield from (entry.name for entry in entries)

    def room(self) -> int:
        self._check_mounted()
        with self._reaching():
            disk = shutil.disk_usage(self._folder)
        return max(disk.free - min(disk.total // 10, MOST_HEADROOM_BYTES), 0)

    def _check_mounted(self) -> None:
        """A volume that has come off leaves an empty folder, in which nothing must be written or missed."""
        with self._reaching(), suppress(FileNotFoundError):
            if (self._folder / ID_FILE).read_bytes().strip() == self.id.encode():
                return
        raise StoreUnavailable(f"{self._folder} has been unmounted, removed or replaced; put it back, or restart")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = StoreFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreUnavailable
            raise kind(f"{error.filename or self._folder}: {error.strerror}") from error


def _identify(folder: Path) -> str:
    """The id is kept in the folder, so that two hosts' folders of the same name are not taken for one."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / ID_FILE).open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (known := file.read().strip()):
            known = f"folder-{secrets.token_hex(4)}"
            file.write(known)
            file.flush()
            os.fsync(file.fileno())
    return known


def _sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
