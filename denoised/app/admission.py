"""Turn a checked request into a job, or into the reason why there is no room for one."""

import asyncio
import logging
import secrets

from pydantic import ByteSize

from denoised.app.accounts import Account
from denoised.app.problems import Problem
from denoised.app.service import Service
from denoised.app.streaming import STORE_THREADS
from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.job import StoredJob
from denoised.jobs.options import JobOptions
from denoised.jobs.place import Place
from denoised.jobs.request import ResolvedRequest
from denoised.jobs.resolving import at_size
from denoised.jobs.webhook_target import Target, check_url
from denoised.queue.api import Idempotency, Limits, NewJob, Refused
from denoised.queue.scripts import OutOfMemory
from denoised.results.storage import UPLOADER

log = logging.getLogger(__name__)

INLINE_KEEP_SECONDS = 60
LARGE_GRID_PIXELS, LARGE_GRID_KEEP_SECONDS = 2**20, 600  # It may have to wait for its turn to be made.

_DELETE = "delete some jobs, or wait until they expire"
_REFUSALS = {
    "mismatch": (422, "this Idempotency-Key was used before with a different request"),
    "too_long": (422, "n × steps is more than the {limit:,} evaluations that this account may queue; ask for less"),
    "too_large": (422, "this job may take {reserved}, and this account can store at most {limit_bytes}"),
    "retired": (503, "the model has just been replaced; try again"),
    "own_queue_full": (429, "this account may queue {limit:,} evaluations; wait for some of its jobs to finish"),
    "queue_full": (503, "the queue is full; try again later"),
    "own_storage_full": (429, "this account has used its share of storage, {limit_bytes}: {use}"),
    "storage_full": (503, "the storage budget of {limit_bytes} is used up: {use}"),
    "disk_full": (503, "the result store's disk is too full for this job; delete some jobs, or free space on it"),
    "own_records_full": (429, f"this account has its share of the jobs that can be kept; {_DELETE}"),
    "records_full": (503, f"Redis holds as many jobs as DENOISED_MAX_REDIS_BYTES allows; {_DELETE}"),
}


def is_kept_briefly(options: JobOptions, idempotency: Idempotency | None, as_picture: bool) -> bool:
    """A caller who gets the picture itself is not expected back, unless the request says otherwise."""
    return as_picture and not (idempotency or options.keep_seconds or options.webhook)


async def admit(
    service: Service,
    account: Account,
    request: ResolvedRequest,
    card: Card,
    inputs: dict[str, bytes],
    options: JobOptions,
    idempotency: Idempotency | None,
    briefly: bool,
) -> StoredJob:
    job_id, webhook = secrets.token_hex(16), _webhook(service, options)
    job = NewJob(
        id=job_id,
        owner=account.owner,
        request=request,
        card=card,
        store=service.storage.store.id,
        keep_seconds=_keep_seconds(
            service, options, _brief_seconds(request, at_size(card, request)) if briefly else None
        ),
        idempotency=idempotency,
        metadata=options.metadata_json,
        webhook=webhook,
        inputs=await _store_inputs(service, job_id, inputs),  # Last, so that a bad option leaves nothing behind.
    )
    try:
        stored = await service.queue.submit(job, _limits(service, account))
    except (Refused, OutOfMemory) as error:  # After any other error, the job may exist.
        await _delete_inputs(service, job)
        raise (_problem(error) if isinstance(error, Refused) else error) from None
    if stored.id != job.id:  # A repeat of it came first.
        await _delete_inputs(service, job)
    log.info(
        "job %s accepted: %d of %s, %s in %d steps", stored.id, request.n, card.name, request.sampler, request.steps
    )
    return stored


def _webhook(service: Service, options: JobOptions) -> str | None:
    if not options.webhook:
        return None
    url = check_url(options.webhook, service.settings.webhook_hosts)
    return Target(url=str(url), root_path=service.settings.root_path).model_dump_json()


def _brief_seconds(request: ResolvedRequest, card: Card) -> int:
    is_large_grid = request.n > 1 and request.n * card.width * card.height > LARGE_GRID_PIXELS
    return LARGE_GRID_KEEP_SECONDS if is_large_grid else INLINE_KEEP_SECONDS


def _keep_seconds(service: Service, options: JobOptions, brief_seconds: int | None) -> float:
    longest = service.settings.result_ttl_seconds
    if options.keep_seconds and options.keep_seconds > longest:
        raise UserError(f"keep_seconds={options.keep_seconds!r:.40} must be a whole number from 1 to {longest:.0f}")
    return min(brief_seconds or options.keep_seconds or longest, longest)


async def _store_inputs(service: Service, job_id: str, inputs: dict[str, bytes]) -> dict[str, Place]:
    if not inputs:
        return {}
    store = service.storage.store_for_scratch(service.storage.store.id, inputs)
    return await asyncio.wrap_future(STORE_THREADS.submit(service.storage.write, store, job_id, UPLOADER, inputs))


async def _delete_inputs(service: Service, job: NewJob) -> None:
    if job.inputs:
        await asyncio.wrap_future(STORE_THREADS.submit(service.storage.delete, job.inputs.values()))


def _limits(service: Service, account: Account) -> Limits:
    settings = service.settings
    return Limits(
        work=settings.max_queued,
        own_work=account.max_queued or settings.max_queued_per_key,
        bytes=settings.max_stored_bytes or service.storage.store.default_budget,
        own_bytes=account.max_stored_bytes,
        room=service.upkeep.room,
        memory=settings.max_redis_bytes,
        is_shared=len(service.access.accounts) > 1,
    )


def _problem(refusal: Refused) -> Problem:
    status, detail = _REFUSALS[refusal.reason]
    amounts = (refusal.limit, refusal.kept_bytes, refusal.reserved_bytes)
    limit_bytes, kept, reserved = (ByteSize(amount).human_readable(True, " ") for amount in amounts)
    if refusal.reserved_bytes > refusal.kept_bytes:
        use = f"unfinished jobs reserve {reserved}, and ended ones hold {kept}; wait for some to finish, or cancel them"
    else:
        use = f"ended jobs hold {kept}, and unfinished ones reserve {reserved}; {_DELETE}"
    detail = detail.format(use=use, limit=refusal.limit, limit_bytes=limit_bytes, reserved=reserved)
    return Problem(status, detail, retry_after=refusal.seconds and min(refusal.seconds, 60))
