"""A worker's side of Redis: claim jobs, keep their leases, report on them."""

import json
import os
import secrets
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import rq
from redis import Redis
from rq.utils import utcformat

from denoised.jobs.card import Card
from denoised.jobs.request import ResolvedRequest
from denoised.queue import scripts
from denoised.settings import Settings

_TIMEOUT_SECONDS = 10  # Reports can be large, and no client is waiting for this call.


class ClaimLimits(NamedTuple):
    """What a worker would take from one queue."""

    to_fill_batch: int  # Images; all that it takes while another worker is idle.
    to_hold: int  # Images that it takes otherwise.
    short_work: int  # With no room, it still takes one job of at most this many evaluations.


class Offer(NamedTuple):
    """One model as a worker serves it."""

    cards: Sequence[Card]  # One for each fingerprint that it draws under.
    precision: str
    rate: float  # Evaluations a second.

    @property
    def tables(self) -> list[str]:
        return [table.id for card in self.cards for table in card.tables]


@dataclass(frozen=True)
class Claim:
    id: str
    execution: str
    queue: str
    format: bytes
    payload: bytes
    ready: str
    alone: bool  # Workers have died holding it, so it must run with no other job.
    scratch: dict[str, bytes]

    def request(self) -> ResolvedRequest:
        """Raises ValueError if the payload is not one of ours."""
        if self.format != b"%d" % scripts.JOB_FORMAT:
            raise ValueError(f"its format is {self.format!r}, and this worker reads {scripts.JOB_FORMAT}")
        try:
            _, _, _, fields = json.loads(zlib.decompress(self.payload))
        except (zlib.error, TypeError) as error:
            raise ValueError("it is not compressed JSON") from error
        request = ResolvedRequest.model_validate(fields)
        if request.n != len(self.ready):
            raise ValueError("it disagrees with its job about n")
        return request

    def state(self, index: int) -> bytes | None:
        return self.scratch.get(f"state:{index}")


@dataclass
class Report:
    claim: Claim
    done: int = 0
    images: Mapping[int, bytes] = field(default_factory=dict)
    states: Mapping[int, bytes] = field(default_factory=dict)
    previews: Mapping[int, bytes] = field(default_factory=dict)
    error: str | None = None
    hand_back: bool = False


class Outcome(IntEnum):
    OVER = 0  # Ended, cancelled, handed back, or given to another worker.
    GO_ON = 1
    PREVIEW = 2


class WorkerQueue:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._redis = Redis.from_url(
            scripts.redis_url(settings), socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=1
        )
        self._script = cache(lambda name: self._redis.register_script(scripts.source(name, settings.lease_seconds)))
        self.name = secrets.token_hex(6)
        self._details = {
            "birth": utcformat(datetime.now(UTC)),
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "version": rq.VERSION,
        }

    def heartbeat(self, offers: Sequence[Offer], claims: Sequence[Claim]) -> None:
        self._run(
            "heartbeat",
            details=self._details | {"last_heartbeat": utcformat(datetime.now(UTC))},
            offers={
                card.version: {
                    "card": card.model_dump_json(),
                    "rate": offer.rate,
                    "meets": [offer.precision, *offer.tables],
                }
                for offer in offers
                for card in offer.cards
            },
            leases={claim.id: claim.execution for claim in claims},
        )

    def sign_off(self) -> None:
        self._run("sign_off")

    def host_has_worker(self) -> bool:
        return socket.gethostname().encode() in self._run("hosts")

    def sweep(self) -> None:
        """Take jobs back from dead workers."""
        scripts.log_swept(self._run("sweep", **scripts.sweep_arguments(self._settings)))

    def claim(self, offer: Offer, limits: Mapping[str, ClaimLimits], newcomer: ClaimLimits, busy: bool) -> list[Claim]:
        """`limits` are for the queues that the worker holds jobs from; `newcomer` is for any other."""
        replies = self._run(
            "claim",
            versions=[card.version for card in offer.cards],
            precision=offer.precision,
            tables=dict.fromkeys(offer.tables, True),
            patience_seconds=self._settings.replaced_model_seconds,
            limits={queue: each._asdict() for queue, each in limits.items()},
            newcomer=newcomer._asdict(),
            busy=busy,
            nonce=secrets.token_hex(6),
        )
        return [
            Claim(
                job_id.decode(),
                execution.decode(),
                queue.decode(),
                job_format,
                payload,
                ready.decode(),
                bool(alone),
                {name.decode(): file for name, file in zip(scratch[::2], scratch[1::2], strict=True)},
            )
            for job_id, execution, queue, job_format, payload, ready, alone, scratch in replies
        ]

    def report(self, reports: Sequence[Report], counts: Mapping[str, int]) -> list[Outcome]:
        """Each job's files are stored in one step with its progress, and only if the job is still ours."""
        summaries: list[dict[str, Any]] = []
        files: list[bytes] = []
        for report in reports:
            kinds = {"images": report.images, "states": report.states, "previews": report.previews}
            files += [file for named in kinds.values() for file in named.values()]
            summaries.append(
                {kind: [str(index) for index in named] for kind, named in kinds.items()}
                | {"id": report.claim.id, "execution": report.claim.execution, "done": report.done}
                | {
                    "error": report.error or False,
                    "hand_back": report.hand_back,
                    "previewed": bool(report.previews),
                }
            )
        return [Outcome(code) for code in self._run("report", *files, reports=summaries, counts=counts)]

    def listen(self, on_work: Callable[[], None]) -> None:
        """Call `on_work` whenever a job is queued, until Redis is lost."""
        with scripts.reaching_redis(), self._redis.pubsub() as subscription:
            subscription.subscribe(scripts.WAKE_CHANNEL)
            while True:
                if subscription.get_message(timeout=_TIMEOUT_SECONDS):
                    on_work()
                else:
                    subscription.ping()  # Finds a connection that died without a word.

    def _run(self, script: str, *files: bytes, **values: Any) -> Any:
        with scripts.reaching_redis():
            return self._script(script)(args=[scripts.arguments(worker=self.name, **values), *files])
