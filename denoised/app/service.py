"""What the routes of one API process share."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from fastapi import Request

from denoised.app.access import Access
from denoised.app.prompt_checks import PromptChecker
from denoised.app.upkeep import Upkeep
from denoised.jobs.card import Card
from denoised.jobs.job import StoredJob
from denoised.queue.api import ApiQueue, Caller
from denoised.queue.changes import ENDED, Changes
from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable
from denoised.results.storage import Storage
from denoised.settings import Settings, parse_model

CARDS_FRESH_SECONDS = 0.25
REREAD_SECONDS = 3  # Queue position and time left change with no announcement.
CLOSING_GRACE_SECONDS = 20


class Service:
    def __init__(self, settings: Settings, only_models: Sequence[str] = ()) -> None:
        self._only_models = only_models  # Set where no other worker can ever join, to hide models served before.
        self.settings, self.access, connection = settings, Access(settings), Connection(settings)
        self.queue, self.storage = ApiQueue(connection), Storage(connection)
        self.changes, self.upkeep = Changes(self.queue.redis), Upkeep(connection, self.storage, self.access)
        self.prompts = PromptChecker(self.queue)
        connection.check_at_start()
        first_model = parse_model(settings.models[0]).name if "models" in settings.model_fields_set else None
        self.default_model = settings.default_model or first_model
        self._cards: list[Card] = []
        self._cards_read_at = -math.inf
        self._closing_since = math.inf

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.upkeep.start()
        listening = asyncio.create_task(self.changes.listen())
        yield
        self.upkeep.stop()
        listening.cancel()
        await asyncio.wait([listening], timeout=1)
        await self.queue.redis.aclose()

    def begin_closing(self) -> None:
        """Let waiting clients go, to ask another process."""
        self._closing_since = time.monotonic()
        self.changes.wake_all()

    async def cards(self) -> list[Card]:
        if time.monotonic() - self._cards_read_at > CARDS_FRESH_SECONDS or not self._cards:
            cards, self._cards_read_at = await self.queue.cards(), time.monotonic()
            self._cards = [card for card in cards if card.name in self._only_models or not self._only_models]
        return self._cards

    async def follow(
        self, job: StoredJob, caller: Caller, seconds: float, *kinds: str, patient: bool = False
    ) -> AsyncGenerator[StoredJob]:
        """Yield the job now and then, and after each change of these kinds, until it ends or time is up.

        An outage of Redis is waited out. A `patient` client is kept for a while even when closing.
        """
        deadline, grace = time.monotonic() + seconds, CLOSING_GRACE_SECONDS if patient else 0
        with self.changes.watch(job.id, ENDED, *kinds) as watch:
            while True:
                with suppress(Unreachable):
                    job = job if job.ended else await self.queue.read(job.id, caller)
                yield job
                left = min(deadline, self._closing_since + grace) - time.monotonic()
                if job.ended or left <= 0:
                    return
                await watch.wait(min(left, REREAD_SECONDS))

    async def wait(self, job: StoredJob, caller: Caller, seconds: float, *, patient: bool = False) -> StoredJob:
        async for latest in self.follow(job, caller, seconds, patient=patient):
            job = latest
        return job


def service_of(request: Request) -> Service:
    """Not a FastAPI dependency: resolving one would cost a status poll a tenth of its time."""
    return request.app.state.service
