"""Keep the private Redis able to start, after a full disk or a power cut."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from denoised.queue.private_redis import find_program

log = logging.getLogger(__name__)

RESERVE_BYTES = 32 * 2**20
FULL_BYTES = 2**20
_BLOCK_BYTES = 2**20


class RedisFiles:
    """Redis exits when it cannot append, and deleting a job is an append too. So a file holds some space back."""

    def __init__(self, data_dir: Path) -> None:
        self._folder, self._reserve = data_dir, data_dir / "reserve"
        self._appended = data_dir / "appendonlydir"
        self._was_full = False

    def prepare(self) -> None:
        self.watch_disk()
        for file in self._appended.glob("*.incr.aof"):
            if zeros := _trim_zeros(file):
                log.warning(
                    "%s ended in %d zero bytes, as a power cut in mid-write leaves it; they have been cut off",
                    file,
                    zeros,
                )

    def watch_disk(self) -> None:
        with suppress(OSError):
            free = shutil.disk_usage(self._folder).free
            if free < FULL_BYTES:
                self._reserve.unlink(missing_ok=True)
                if not self._was_full:
                    log.error("%s; any reserve was released, so that Redis can go on for now", self._disk_is_full())
                self._was_full = True
            elif free > 2 * RESERVE_BYTES:
                self._was_full = False
                if not self._reserve.exists():
                    self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def why_it_failed(self) -> str:
        if shutil.disk_usage(self._folder).free < FULL_BYTES:
            return self._disk_is_full()
        redis_log = self._folder / "redis.log"
        with suppress(OSError):
            if b"redis-check-aof" in redis_log.read_bytes()[-1000:]:
                checker = Path(find_program()).resolve().with_name("redis-check-aof")
                return (
                    f"its append-only file is damaged; copy {self._appended}, and then run"
                    f" `{checker} --fix {self._appended}/appendonly.aof.manifest`, which drops what follows the damage"
                )
        return f"the reason is at the end of {redis_log}"

    def _disk_is_full(self) -> str:
        return f"the disk of {self._folder} is full; delete jobs or other files"


def _trim_zeros(path: Path) -> int:
    """A command ends in a newline, and is synced before it is answered. So nobody was told of anything there."""
    size = end = path.stat().st_size
    with path.open("r+b") as file:
        while end:
            start = max(end - _BLOCK_BYTES, 0)
            file.seek(start)
            end = start + len(file.read(end - start).rstrip(b"\0"))
            if end > start:
                break
        if end < size:
            file.truncate(end)
    return size - end
