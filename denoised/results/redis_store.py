"""Objects as strings in Redis, for hosts that share nothing else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from denoised.jobs.place import REDIS_STORE
from denoised.queue.connection import Connection
from denoised.queue.layout import OBJECT_PREFIX
from denoised.queue.scripts import OutOfMemory, Unreachable, reaching_redis
from denoised.results.store import StoreFull, StoreUnavailable


class RedisStore:
    id = REDIS_STORE
    default_budget: int | None = 2**30

    def __init__(self, connection: Connection) -> None:
        self._redis = connection.redis

    def put(self, name: str, contents: bytes) -> None:
        with _reaching():
            self._redis.set(OBJECT_PREFIX + name, contents)

    def get(self, name: str, start: int, length: int) -> bytes:
        with _reaching():
            return cast(bytes, self._redis.getrange(OBJECT_PREFIX + name, start, start + length - 1))

    def delete(self, names: Sequence[str]) -> None:
        with _reaching():
            self._redis.delete(*(OBJECT_PREFIX + name for name in names))

    def names(self) -> Iterator[str]:
        with _reaching():
            for key in self._redis.scan_iter(f"{OBJECT_PREFIX}*", count=1000):
                yield key.decode(errors="replace").removeprefix(OBJECT_PREFIX)

    def room(self) -> None:
        return None


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        with reaching_redis():
            yield
    except OutOfMemory as error:
        raise StoreFull(str(error)) from error
    except Unreachable as error:
        raise StoreUnavailable(f"Redis: {error}") from error
