"""The API's side of Redis: submit, read and cancel."""

import asyncio
import json
import secrets
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from rq.job import Job as RQJob

from denoised.jobs.card import Card, merged
from denoised.jobs.job import StoredJob
from denoised.jobs.request import ResolvedRequest
from denoised.queue import scripts
from denoised.settings import Settings

CONNECTIONS = 32  # Waiting clients hold none.


class Caller(NamedTuple):
    """Known by an API key's owner name, or by one job's token."""

    owner: str | None = None
    token: str | None = None


class Idempotency(NamedTuple):
    """Digests of an idempotency key and of the request that came with it."""

    key: str
    request: str


class Refused(Exception):
    """`reason` is one of the outcomes of submit.lua; `seconds` is how long to wait, if waiting can help."""

    def __init__(self, reason: str, seconds: int | None = None) -> None:
        self.reason, self.seconds = reason, seconds


class NoSuchJob(Exception):
    """It never existed, has expired, or is someone else's."""


class ApiQueue:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # One retry replaces a connection that a restart of Redis left dead. Every script is safe to repeat.
        pool = BlockingConnectionPool.from_url(
            scripts.redis_url(settings),
            max_connections=CONNECTIONS,
            timeout=None,
            socket_timeout=None,
            retry=Retry(NoBackoff(), 1),
        )
        self.redis = Redis.from_pool(pool)
        self._scripts: dict[str, AsyncScript] = {}

    async def submit(
        self,
        job_id: str,
        request: ResolvedRequest,
        card: Card,
        owner: str,
        inputs: Mapping[str, bytes],
        idempotency: Idempotency | None,
    ) -> StoredJob:
        stored = RQJob.create(
            "denoised.draw",  # A label only: workers never call what a payload names.
            kwargs=request.model_dump(),
            connection=self.redis,  # type: ignore[arg-type]
            id=job_id,
            origin=f"{card.version}/{owner}",
            description=request.model_dump_json(),
            serializer="json",
        ).to_dict()
        payload = stored.pop("data")
        job = {name: value for name, value in stored.items() if value} | {
            "id": job_id,
            "format": scripts.JOB_FORMAT,
            "enqueued_at": stored["created_at"],
            "result_ttl": self._settings.result_ttl_seconds,
            "version": card.version,
            "owner": owner,
            "token": secrets.token_urlsafe(18),
            "total": request.n * request.evaluations_per_image,
            "done": 0,
            "ready": "0" * request.n,
            "fetched": "0" * request.n,
            "bytes": request.n * card.png_bytes + sum(map(len, inputs.values())),
        }
        if request.table:
            job["table"] = request.table
        if request.precision:
            job |= {"precision": request.precision, "precision_asked": 1}
        if idempotency:
            job |= {"replay": f"{owner}:{idempotency.key}", "digest": idempotency.request}
        limits = self._settings.model_dump(include={"max_queued_per_key", "max_queued", "max_stored_bytes"})
        limits["several_keys"] = len(self._settings.api_keys) > 1
        outcome, *rest = await self.run("submit", payload, *inputs.values(), job=job, inputs=[*inputs], **limits)
        if outcome != b"accepted":
            raise Refused(outcome.decode(), *rest)
        return StoredJob.model_validate_json(rest[0])

    async def replayed(self, owner: str, idempotency: Idempotency) -> StoredJob | None:
        reply = await self.run("replay", replay=f"{owner}:{idempotency.key}", digest=idempotency.request)
        return StoredJob.model_validate_json(reply) if reply else None

    async def read(self, job_id: str, caller: Caller) -> StoredJob:
        return StoredJob.model_validate_json(await self.run_on_job("read", job_id, caller))

    async def page(self, owner: str, limit: int, before: float | None) -> list[StoredJob]:
        cursor = None if before is None else repr(before)
        return [
            StoredJob.model_validate_json(j) for j in await self.run("list", owner=owner, limit=limit, before=cursor)
        ]

    async def cancel(self, job_id: str, caller: Caller, *, remove: bool = False) -> StoredJob:
        return StoredJob.model_validate_json(await self.run_on_job("cancel", job_id, caller, remove=remove))

    async def cards(self) -> list[Card]:
        """Live versions first, the newest leading; then the rest, by when a worker last served them."""
        ranked = []
        for stored, workers, offers, first_seen, last_seen in await self.run("cards"):
            offered = [Card.model_validate_json(text) for _, text in sorted(offers)]
            card = (
                merged(offered) if offered else Card.model_validate_json(stored).model_copy(update={"precisions": []})
            )
            card.workers = workers
            ranked.append(((workers > 0, not card.is_earlier, float(first_seen if workers else last_seen)), card))
        return [card for _, card in sorted(ranked, key=itemgetter(0), reverse=True)]

    async def statistics(self) -> dict[str, Any]:
        return json.loads(await self.run("statistics"))

    async def sweep(self) -> None:
        """Take jobs back from dead workers."""
        scripts.log_swept(await self.run("sweep", **scripts.sweep_arguments(self._settings)))

    async def run_on_job(self, script: str, job_id: str, caller: Caller, **values: Any) -> Any:
        reply = await self.run(script, id=job_id, owner=caller.owner, token=caller.token, **values)
        if reply is None:
            raise NoSuchJob
        return reply

    async def run(self, script: str, *files: bytes, **values: Any) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.redis.register_script(scripts.source(script, self._settings.lease_seconds))
        with scripts.reaching_redis():
            async with asyncio.timeout(scripts.TIMEOUT_SECONDS):
                return await self._scripts[script](args=[scripts.arguments(**values), *files])
