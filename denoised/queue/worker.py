"""A worker's side of Redis: claim jobs, keep their leases, report on them."""

import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, NamedTuple

import rq
from rq.utils import utcformat

from denoised.jobs.card import Card
from denoised.jobs.place import Place, parse_places
from denoised.jobs.request import ResolvedRequest
from denoised.queue import layout, scripts
from denoised.queue.connection import TIMEOUT_SECONDS, Connection


class ClaimLimits(NamedTuple):
    """What a worker would take from one queue."""

    to_fill_batch: int  # Images; all that it takes while another worker is idle.
    to_hold: int  # Images that it takes otherwise.
    short_work: int  # With no room, it still takes one job of at most this many evaluations.


class Offer(NamedTuple):
    """One model as a worker serves it."""

    cards: Sequence[Card]  # One for each fingerprint that it draws under.
    precision: str
    rate: float  # Evaluations a second, at the model's own size.
    tokenizers: bytes = b""  # A JSON list of their files.

    @property
    def tables(self) -> list[str]:
        return [table.id for card in self.cards for table in card.tables]


@dataclass(frozen=True)
class Claim:
    id: str
    execution: str
    queue: str
    description: bytes
    ready: str
    alone: bool  # Workers have died holding it, so it must run with no other job.
    store: str  # Where the API that accepted it would have its files.
    places: dict[str, Place]  # Of the files that it has so far.

    def request(self) -> ResolvedRequest:
        """Raises ValueError if the description is not a request."""
        request = ResolvedRequest.model_validate_json(self.description)
        if request.n != len(self.ready):
            raise ValueError("it disagrees with its job about n")
        return request


@dataclass
class Report:
    claim: Claim
    done: int = 0
    places: dict[str, Place] = field(default_factory=dict)  # Of the images and states that were just stored.
    previews: Mapping[int, bytes] = field(default_factory=dict)
    withheld: Sequence[int] = ()
    error: str | None = None
    waiting_for: str | None = None
    hand_back: bool = False


class Outcome(IntEnum):
    OVER = 0  # Ended, cancelled, handed back, or given to another worker.
    GO_ON = 1
    PREVIEW = 2


class WorkerQueue:
    """Safe to use from several threads."""

    def __init__(self, connection: Connection, store: str) -> None:
        """`store` is the id of the result store that the worker has."""
        self._connection, self._store = connection, store
        self.name = secrets.token_hex(6)
        self._details = {
            "birth": utcformat(datetime.now(UTC)),
            "hostname": socket.gethostname(),
            "pid": os.getpid(),
            "version": rq.VERSION,
        }

    def heartbeat(self, offers: Sequence[Offer], claims: Sequence[Claim]) -> None:
        lacking = self._run(
            "heartbeat",
            details=self._details | {"last_heartbeat": utcformat(datetime.now(UTC))},
            offers={
                card.version: {
                    "card": card.model_dump_json(),
                    "rate": offer.rate,
                    "tokenizer_bytes": len(offer.tokenizers),
                    "meets": self._needs_met(offer),
                }
                for offer in offers
                for card in offer.cards
            },
            leases={claim.id: claim.execution for claim in claims},
        )
        for offer in offers:
            if offer.cards[0].version.encode() in lacking:
                self._run("publish_tokenizers", offer.tokenizers, version=offer.cards[0].version)

    def sign_off(self) -> None:
        self._run("sign_off")

    def claim(self, offer: Offer, limits: Mapping[str, ClaimLimits], newcomer: ClaimLimits, busy: bool) -> list[Claim]:
        """`limits` are for the queues that the worker holds jobs from; `newcomer` is for any other."""
        replies = self._run(
            "claim",
            versions=[card.version for card in offer.cards],
            precision=offer.precision,
            meets=dict.fromkeys(self._needs_met(offer), True),
            patience_seconds=self._connection.settings.replaced_model_seconds,
            limits={queue: each._asdict() for queue, each in limits.items()},
            newcomer=newcomer._asdict(),
            busy=busy,
            nonce=secrets.token_hex(6),
        )
        return [_claim_of(*reply) for reply in replies]

    def report(self, reports: Sequence[Report], counts: Mapping[str, int]) -> list[Outcome]:
        """Each job's files are committed in one step with its progress, and only if the job is still ours."""
        summaries: list[dict[str, Any]] = []
        previews: list[bytes] = []
        for report in reports:
            summary = {
                "id": report.claim.id,
                "execution": report.claim.execution,
                "done": report.done,
                "places": {name: str(place) for name, place in report.places.items()},
                "previews": {index: position for position, index in enumerate(report.previews, len(previews))},
                "withheld": report.withheld,
                "error": report.error,
                "waiting_for": report.waiting_for,
                "hand_back": report.hand_back,
            }
            summaries.append(scripts.without_none(summary))
            previews += report.previews.values()
        return [Outcome(code) for code in self._run("report", *previews, reports=summaries, counts=counts)]

    def listen(self, on_work: Callable[[], None]) -> None:
        """Call `on_work` whenever a job is queued, until Redis is lost."""
        with scripts.reaching_redis(), self._connection.redis.pubsub() as subscription:
            subscription.subscribe(layout.WAKE_CHANNEL)
            while True:
                if subscription.get_message(timeout=TIMEOUT_SECONDS):
                    on_work()
                else:
                    subscription.ping()  # Finds a connection that died without a word.

    def _needs_met(self, offer: Offer) -> list[str]:
        return [offer.precision, self._store, *offer.tables]

    def _run(self, script: str, *files: bytes, **values: Any) -> Any:
        return self._connection.run(script, *files, worker=self.name, **values)


def host_has_worker(connection: Connection) -> bool:
    return socket.gethostname().encode() in connection.run_unprepared("hosts")


def _claim_of(
    job_id: bytes,
    execution: bytes,
    queue: bytes,
    description: bytes,
    ready: bytes,
    alone: int,
    store: bytes,
    files: list[bytes],
) -> Claim:
    names = [name.decode(errors="replace") for name in files[::2]]
    return Claim(
        id=job_id.decode(),
        execution=execution.decode(),
        queue=queue.decode(errors="replace"),
        description=description,
        ready=ready.decode(),
        alone=bool(alone),
        store=store.decode(errors="replace"),
        places=parse_places(dict(zip(names, files[1::2], strict=True))),
    )
