"""What an API process does in the background. Each chore has a thread, so that one that hangs stops no other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from denoised.app.access import Access
from denoised.app.accounts import owner_of_key
from denoised.outage import Outage
from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable
from denoised.queue.sweeper import sweep
from denoised.results import collector
from denoised.results.storage import Storage
from denoised.results.store import StoreUnavailable

log = logging.getLogger(__name__)

COLLECTION_SECONDS = 6 * 3600
COLLECTION_RETRY_SECONDS = 60


class Upkeep:
    def __init__(self, connection: Connection, storage: Storage, access: Access) -> None:
        self._connection, self._storage, self._access = connection, storage, access
        self._stopped = threading.Event()
        self._redis_outage, self._store_outage = Outage("Redis"), Outage("the result store")
        self._collection_due = time.monotonic()
        self._adopted: set[tuple[str, str]] = set()
        self.room = storage.store.room()  # As last measured, so that no request waits for a disk.

    def start(self) -> None:
        chores = (self._sweep, self._tend_store, self._collect, self._access.reload, self._adopt_jobs)
        for chore in chores:
            threading.Thread(target=self._repeat, args=(chore,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _repeat(self, chore: Callable[[], None]) -> None:
        while True:
            try:
                with suppress(Unreachable):  # The sweep logs it.
                    chore()
            except Exception:
                log.exception("a background chore failed")
            if self._stopped.wait(self._connection.settings.heartbeat_seconds):
                return

    def _sweep(self) -> None:
        with self._redis_outage.trying(Unreachable):
            sweep(self._connection)

    def _tend_store(self) -> None:
        with self._store_outage.trying(StoreUnavailable):
            self.room = self._storage.store.room()
            collector.empty_trash(self._connection, self._storage.store)

    def _collect(self) -> None:
        if time.monotonic() < self._collection_due:
            return
        self._connection.prepare()
        self._collection_due = time.monotonic() + COLLECTION_RETRY_SECONDS
        try:
            for store in self._storage.stores.values():
                collector.collect_orphans(self._connection, store)
            self._collection_due = time.monotonic() + COLLECTION_SECONDS
        except StoreUnavailable as error:
            log.warning("cannot list the result store: %s", error)

    def _adopt_jobs(self) -> None:
        """A key that has moved from DENOISED_API_KEYS into the file brings its jobs to its account."""
        for key, owner in self._access.owners_in_file.items() - self._adopted:
            while self._connection.run("adopt", old_owner=owner_of_key(key), owner=owner):
                pass
            self._adopted.add((key, owner))
