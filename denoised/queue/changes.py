"""Tell any number of waiting clients when their jobs change, over one Redis connection."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis.asyncio import Redis

from denoised.queue.layout import CHANGES_CHANNEL
from denoised.queue.scripts import Unreachable, reaching_redis

ENDED, MOVED, PREVIEWED = "ended", "moved", "previewed"
_PING_SECONDS = 10


class Watch:
    def __init__(self, kinds: tuple[str, ...]) -> None:
        self.kinds, self.signal = kinds, asyncio.Event()

    async def wait(self, seconds: float) -> None:
        """Until a change that has not been waited for yet, or for `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.signal.wait()
        self.signal.clear()


class Changes:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)

    @contextmanager
    def watch(self, job_id: str, *kinds: str) -> Iterator[Watch]:
        watch = Watch(kinds)
        self._watches[job_id].add(watch)
        try:
            yield watch
        finally:
            self._watches[job_id].discard(watch)
            if not self._watches[job_id]:
                del self._watches[job_id]

    def wake_all(self) -> None:
        for watches in self._watches.values():
            for watch in watches:
                watch.signal.set()

    async def listen(self) -> None:
        while True:
            with suppress(Unreachable), reaching_redis():
                await self._listen_until_cut_off()
            await asyncio.sleep(0.25)

    async def _listen_until_cut_off(self) -> None:
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(CHANGES_CHANNEL)
            while True:
                message = await subscription.get_message(timeout=_PING_SECONDS)
                if message is None:
                    await subscription.ping()  # Finds a connection that died without a word.
                elif message["type"] == "subscribe":
                    self.wake_all()  # Anything may have happened while nobody listened.
                elif message["type"] == "message":
                    kind, _, job_id = message["data"].decode(errors="replace").partition(" ")
                    for watch in self._watches.get(job_id, ()):
                        if kind in watch.kinds:
                            watch.signal.set()
