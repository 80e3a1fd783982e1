"""The API's side of Redis: submit, read and cancel."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic import ValidationError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from rq.utils import utcformat

from denoised.jobs.card import Card, merged
from denoised.jobs.job import UNDRAWN, StoredJob
from denoised.jobs.place import REDIS_STORE, Place, parse_places
from denoised.jobs.request import ResolvedRequest
from denoised.jobs.resolving import at_size
from denoised.queue import layout, scripts
from denoised.queue.connection import Connection

CALLS_AT_ONCE = 31  # Each holds a connection. Waiting clients hold none.


class Caller(NamedTuple):
    """Known by an account's name, or by one job's token."""

    owner: str | None = None
    token: str | None = None


class Idempotency(NamedTuple):
    """Digests of an idempotency key and of the request that came with it."""

    key: str
    request: str


class NewJob(NamedTuple):
    id: str
    owner: str
    request: ResolvedRequest
    card: Card
    store: str
    inputs: Mapping[str, Place]
    keep_seconds: float
    idempotency: Idempotency | None
    metadata: str | None  # JSON, as is `webhook`.
    webhook: str | None


class Limits(NamedTuple):
    """What a new job is checked against. Work is in evaluations."""

    work: int
    own_work: int
    bytes: int | None  # None for a share of `room`.
    own_bytes: int | None
    room: int | None  # What the store's disk can still take.
    memory: int  # For jobs whose pictures are not in Redis.
    is_shared: bool  # Whether there are other accounts.


class Preview(NamedTuple):
    job: StoredJob
    is_current: bool
    finished: dict[int, Place]
    estimates: dict[int, bytes]


@dataclass
class Refused(Exception):
    reason: str  # One of submit.lua's.
    seconds: int | None = None  # How long to wait, if waiting can help.
    limit: int = 0
    kept_bytes: int = 0
    reserved_bytes: int = 0


class NoSuchJob(Exception):
    """It never existed, has expired, or is someone else's."""


class DamagedJob(Exception):
    """Something else has written over its record in Redis."""


class ApiQueue:
    def __init__(self, connection: Connection) -> None:
        """It answers once `connection` has been prepared, which is another thread's work."""
        self._connection = connection
        # One retry replaces a connection that a restart of Redis left dead. Every script is safe to repeat.
        pool = BlockingConnectionPool.from_url(
            scripts.redis_url(connection.settings),
            max_connections=CALLS_AT_ONCE + 1,  # One listens for changes.
            timeout=None,
            socket_timeout=None,
            retry=Retry(NoBackoff(), 1),
        )
        self.redis = Redis.from_pool(pool)
        self._scripts: dict[str, AsyncScript] = {}
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._timed_out_at = -math.inf

    async def submit(self, job: NewJob, limits: Limits) -> StoredJob:
        outcome, *details = await self._run(
            "submit",
            job=_fields_of(job),
            inputs={name: str(place) for name, place in job.inputs.items()},
            image_bytes=job.request.n * (at_size(job.card, job.request).png_bytes + job.request.text_bytes),
            limits=scripts.without_none(limits._asdict()),
        )
        if outcome != b"accepted":
            raise Refused(outcome.decode(), *details)
        return _job_of(details[0])

    async def replayed(self, owner: str, idempotency: Idempotency) -> StoredJob | None:
        reply = await self._run("replay", replay=f"{owner}:{idempotency.key}", digest=idempotency.request)
        return _job_of(reply) if reply else None

    async def read(self, job_id: str, caller: Caller) -> StoredJob:
        return _job_of(await self._run_on_job("read", job_id, caller))

    async def locate(self, job_id: str, caller: Caller, index: int | None = None) -> tuple[StoredJob, dict[int, Place]]:
        """Where one image is, or all those of a job that has ended."""
        job, *places = await self._run_on_job("locate", job_id, caller, index=index)
        return _job_of(job), parse_places(dict(enumerate(places, index or 0)))

    async def preview(self, job_id: str, caller: Caller) -> Preview:
        """Asking starts the previews."""
        job, is_current, places, previews = await self._run_on_job("preview", job_id, caller)
        estimates = {index: preview for index, preview in enumerate(previews) if preview}
        return Preview(_job_of(job), bool(is_current), parse_places(dict(enumerate(places))), estimates)

    async def page(self, owner: str, limit: int, before: float | None) -> tuple[list[StoredJob], float | None]:
        """Also the next page's `before`, if there is one."""
        views, following = await self._run(
            "list", owner=owner, limit=limit, before=None if before is None else repr(before)
        )
        jobs = []
        for view in views:
            with suppress(DamagedJob):
                jobs.append(_job_of(view))
        return jobs, following and float(following)

    async def cancel(self, job_id: str, caller: Caller) -> StoredJob:
        return _job_of(await self._run_on_job("cancel", job_id, caller))

    async def delete(self, job_id: str, caller: Caller) -> None:
        await self._run_on_job("cancel", job_id, caller, remove=True)

    async def keep(self, job_id: str, caller: Caller, seconds: float) -> None:
        await self._run_on_job("keep", job_id, caller, seconds=math.ceil(seconds))

    async def cards(self) -> list[Card]:
        """Live versions first, the newest leading; then the rest, by when a worker last served them."""
        ranked = []
        for stored, workers, offers, first_seen, last_seen in await self._run("cards"):
            with suppress(ValidationError):  # A worker's next heartbeat mends a damaged card.
                card = _card_of(stored, [text for _, text in sorted(offers)])
                card.workers = workers
                ranked.append(((workers > 0, not card.is_earlier, float(first_seen if workers else last_seen)), card))
        return [card for _, card in sorted(ranked, key=itemgetter(0), reverse=True)]

    async def tokenizers(self, version: str) -> bytes | None:
        """A JSON list of their files."""
        return await self._run("tokenizers", version=version)

    async def statistics(self) -> dict[str, Any]:
        return json.loads((await self._run("statistics")).decode(errors="replace"))

    async def _run_on_job(self, script: str, job_id: str, caller: Caller, **values: Any) -> Any:
        reply = await self._run(script, id=job_id, owner=caller.owner, token=caller.token, **values)
        if reply is None:
            raise NoSuchJob
        return reply

    async def _run(self, script: str, **values: Any) -> Any:
        if not self._connection.deployment_id:
            raise self._connection.why_unprepared.with_traceback(None)
        if script not in self._scripts:
            source = scripts.source(script, self._connection.settings.lease_seconds)
            self._scripts[script] = self.redis.register_script(source)
        asked_at = time.monotonic()
        # Waiting for a turn in a burst is no outage, unless a call ahead has found one.
        async with self._turns:
            with scripts.reaching_redis():
                if self._timed_out_at > asked_at:
                    raise TimeoutError
                try:
                    async with asyncio.timeout(scripts.TIMEOUT_SECONDS):
                        return await self._scripts[script](args=[scripts.arguments(**values)])
                except TimeoutError:
                    self._timed_out_at = time.monotonic()
                    raise


def _fields_of(job: NewJob) -> dict[str, Any]:
    request, stamp = job.request, utcformat(datetime.now(UTC))
    of_rq = {
        "id": job.id,
        "origin": layout.queue_name(job.card.version, job.owner),
        "data": layout.DRAWING_PAYLOAD,
        "description": request.model_dump_json(),
        "created_at": stamp,
        "enqueued_at": stamp,
        "result_ttl": math.ceil(job.keep_seconds),
    }
    ours = {
        "format": layout.FORMAT,
        "version": job.card.version,
        "owner": job.owner,
        "token": secrets.token_urlsafe(18),
        "total": request.n * request.evaluations_per_image,
        "weight": request.weight(job.card.width, job.card.height),
        "ready": UNDRAWN * request.n,
        "store": job.store,
        "input_store": next((place.store for place in job.inputs.values() if place.store != REDIS_STORE), None),
        "table": request.table,
        "metadata": job.metadata,
        "webhook": job.webhook,
    }
    if request.precision:
        ours |= {"precision": request.precision, "precision_asked": 1}
    if job.idempotency:
        ours |= {"replay": f"{job.owner}:{job.idempotency.key}", "digest": job.idempotency.request}
    return scripts.without_none(of_rq | ours)


def _job_of(view: bytes) -> StoredJob:
    try:
        return StoredJob.model_validate_json(view)
    except ValidationError as error:
        raise DamagedJob from error


def _card_of(stored: bytes, offered: list[bytes]) -> Card:
    if offered:
        return merged([Card.model_validate_json(text) for text in offered])
    return Card.model_validate_json(stored).model_copy(update={"precisions": []})
