"""A job's files, packed into the objects of a store and read back in bounded pieces."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from denoised.jobs.place import REDIS_STORE, Place
from denoised.queue.connection import Connection
from denoised.results.opening import open_store
from denoised.results.redis_store import RedisStore
from denoised.results.store import ObjectMissing, OtherStore, Store, StoreUnavailable

SMALL_BYTES = 256 * 2**10  # Inputs and states up to this stay in Redis, where any worker can read them.
OBJECT_BYTES = 32 * 2**20
PIECE_BYTES = 512 * 2**10
UPLOADER = "upload"  # The writer of an edit's inputs. A worker writes as its claim's execution.


class ObjectName(NamedTuple):
    deployment_id: str
    job_id: str
    writer: str
    written_at: int
    nonce: str

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @classmethod
    def parse(cls, name: str) -> ObjectName | None:
        match = re.fullmatch(r"([0-9a-f]+)-([0-9a-f]{32})-(\w+)-(\d+)-([0-9a-f]{8})", name, re.ASCII)
        return match and cls(match[1], match[2], match[3], int(match[4]), match[5])


class Storage:
    """The configured store, and Redis, which every process has as well."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        in_redis = RedisStore(connection)
        self.store = open_store(connection) or in_redis
        self.stores: dict[str, Store] = {in_redis.id: in_redis, self.store.id: self.store}

    def store_for(self, wanted: str) -> Store:
        """A worker that lacks the API's store uses Redis, so that the API can read what it writes."""
        return self.stores.get(wanted, self.stores[REDIS_STORE])

    def store_for_scratch(self, wanted: str, files: Mapping[str, bytes]) -> Store:
        return self.store_for(wanted if sum(map(len, files.values())) > SMALL_BYTES else REDIS_STORE)

    def write(self, store: Store, job_id: str, writer: str, files: Mapping[str, bytes]) -> dict[str, Place]:
        """As one object, and so with one sync, unless they are very large."""
        at_once = max(OBJECT_BYTES // max(map(len, files.values()), default=1), 1)
        names, places = list(files), dict[str, Place]()
        try:
            for first in range(0, len(names), at_once):
                group = {name: files[name] for name in names[first : first + at_once]}
                places |= self._write_object(store, job_id, writer, group)
        except StoreUnavailable:
            self.delete(places.values())  # They would take the room that the next try needs.
            raise
        return places

    def read[Key](self, places: Mapping[Key, Place]) -> Iterator[tuple[Key, bytes]]:
        """In the given order. Small neighbours in one object are fetched together."""
        for group in _neighbours(places):
            first, last = places[group[0]], places[group[-1]]
            contents = b"".join(self.pieces(first._replace(length=last.end - first.start)))
            for key in group:
                yield key, contents[places[key].start - first.start : places[key].end - first.start]

    def pieces(self, place: Place) -> Iterator[bytes]:
        if place.store not in self.stores:
            raise OtherStore(f"this process does not have the store {place.store}")
        for start in range(place.start, place.end, PIECE_BYTES):
            length = min(PIECE_BYTES, place.end - start)
            piece = self.stores[place.store].get(place.object, start, length)
            if len(piece) != length:
                raise ObjectMissing(place.object)
            yield piece

    def delete(self, places: Iterable[Place]) -> None:
        """Files that were never committed. If the store is away, they are collected later."""
        with suppress(StoreUnavailable):
            for store, name in {(place.store, place.object) for place in places}:
                self.stores[store].delete([name])

    def _write_object(self, store: Store, job_id: str, writer: str, files: Mapping[str, bytes]) -> dict[str, Place]:
        name = ObjectName(self._connection.deployment_id, job_id, writer, int(time.time()), secrets.token_hex(4))
        store.put(str(name), b"".join(files.values()))
        places, start = {}, 0
        for file_name, contents in files.items():
            places[file_name] = Place(store.id, str(name), start, len(contents))
            start += len(contents)
        return places


def _neighbours[Key](places: Mapping[Key, Place]) -> Iterator[list[Key]]:
    """Runs of files that follow each other in one object, and together fit in a piece."""
    group: list[Key] = []
    for key, place in places.items():
        if group:
            first, last = places[group[0]], places[group[-1]]
            if (place.object, place.start) != (last.object, last.end) or place.end - first.start > PIECE_BYTES:
                yield group
                group = []
        group.append(key)
    if group:
        yield group
