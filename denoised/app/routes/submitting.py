"""POST /v1/generate and /v1/edit."""

import asyncio
import hashlib
import json
import logging
import secrets
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from denoised.app import uploads
from denoised.app.documents import job_response, job_url
from denoised.app.preferences import PREFER_PARAMETER, wait_seconds, wants_picture
from denoised.app.problems import Problem, documented
from denoised.app.routes.downloads import grid_response
from denoised.app.service import service_of
from denoised.app.uploads import Files
from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.job import Job, StoredJob
from denoised.jobs.request import EditRequest, GenerateRequest
from denoised.jobs.resolving import choose_card, resolve
from denoised.jobs.validation import Fields, validate
from denoised.queue.api import Caller, Idempotency, NoSuchJob, Refused
from denoised.queue.scripts import Unreachable

log = logging.getLogger(__name__)
router = APIRouter(tags=["Submit"])

_REFUSALS = {
    "mismatch": (422, "this Idempotency-Key was used before with a different request"),
    "too_long": (422, "n × steps is more work than may ever be queued; ask for less at a time"),
    "too_large": (422, "n images may take more than the whole storage budget; ask for fewer at a time"),
    "key_storage_full": (429, "this key has its share of storage; download or delete some of its results"),
    "retired": (503, "the model has just been replaced; try again"),
    "key_full": (429, "this key has as much work queued as it may; wait for some to finish"),
    "queue_full": (503, "the queue is full; try again later"),
    "storage_full": (503, "storage is full of results that nobody has downloaded; fetch or delete some"),
}


def _operation(media_type: str, schema: dict[str, Any], required: bool) -> dict[str, Any]:
    idempotency = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
    ended = {"model": Job, "description": "The job ended within the wait", "content": {"image/png": {}}}
    return {
        "status_code": 202,
        "response_model": Job,
        "responses": {200: ended} | documented(400, 404, 409, 429, 500, 504),
        "openapi_extra": {
            "parameters": [PREFER_PARAMETER, idempotency],
            "requestBody": {"required": required, "content": {media_type: {"schema": schema}}},
        },
    }


@router.post("/v1/generate", **_operation("application/json", GenerateRequest.model_json_schema(), False))
async def generate(request: Request) -> Response:
    """Queue new pictures. With `Accept: image/png` the answer is the picture itself."""
    owner = service_of(request).keys.owner(request)
    body = await request.body()  # JSON whatever its declared type: `curl -d` calls it a form.
    try:
        fields = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise Problem(400, f'the body must be JSON, such as {{"n": 4}}: {error}') from error
    asked = _validate(request, GenerateRequest, fields)
    return await _accept(request, owner, asked, None)


@router.post("/v1/edit", **_operation("multipart/form-data", uploads.form_schema(), True))
async def edit(request: Request) -> Response:
    """Queue variations of `image`, or with a `mask`, repaint part of it."""
    owner = service_of(request).keys.owner(request)
    async with uploads.form_of(request) as (fields, files):
        return await _accept(request, owner, _validate(request, EditRequest, fields), files)


def _validate(request: Request, kind: type[Fields], fields: object) -> Fields:
    if request.query_params:
        raise UserError(f"{next(iter(request.query_params))!r:.80} belongs in the body, not in the URL")
    if not isinstance(fields, dict):
        raise UserError('the body must be a JSON object, such as {"n": 4}')
    return validate(kind, fields)


async def _card(request: Request, asked: GenerateRequest) -> Card:
    service = service_of(request)
    cards = await service.cards()
    is_default = service.default_model and asked.model in (None, service.default_model)
    if not cards or (is_default and all(card.name != service.default_model for card in cards)):
        raise Problem(503, "no worker has loaded the model yet", retry_after=2)
    return choose_card(cards, asked, service.default_model)


async def _accept(request: Request, owner: str, asked: GenerateRequest, files: Files | None) -> Response:
    service, caller = service_of(request), Caller(owner)
    as_picture, seconds = wants_picture(request), wait_seconds(request)
    idempotency = await _idempotency(request, asked, files)
    # A repeat gets its job even if its model has been replaced since.
    earlier = await service.queue.replayed(owner, idempotency) if idempotency else None
    job = earlier or await _submit(request, owner, asked, files, idempotency)

    waits = as_picture or seconds is not None
    if waits:
        seconds = service.settings.max_wait_seconds if seconds is None else seconds
        job = await _wait(request, job, caller, seconds, patient=as_picture, cancel_on_hang_up=not idempotency)
    if as_picture:
        response = await _picture(request, job, caller)
    else:
        response = job_response(request, job, 200 if waits and job.ended else 202)
    response.headers["Location"] = job_url(request, job)
    return response


async def _submit(
    request: Request, owner: str, asked: GenerateRequest, files: Files | None, idempotency: Idempotency | None
) -> StoredJob:
    card, inputs = await _card(request, asked), dict[str, bytes]()
    if files and isinstance(asked, EditRequest):
        inputs, asked.repaint = await uploads.prepare(files, asked.repaint, card)
    resolved = resolve(asked, card)
    try:
        job = await service_of(request).queue.submit(secrets.token_hex(16), resolved, card, owner, inputs, idempotency)
    except Refused as refusal:
        raise Problem(*_REFUSALS[refusal.reason], retry_after=refusal.seconds and min(refusal.seconds, 60)) from None
    log.info(
        "job %s accepted: %d of %s, %s in %d steps",
        job.id,
        resolved.n,
        resolved.model,
        resolved.sampler,
        resolved.steps,
    )
    return job


async def _idempotency(request: Request, asked: GenerateRequest, files: Files | None) -> Idempotency | None:
    key = request.headers.get("idempotency-key", "").strip(' "')
    if not key:
        return None
    content = asked.model_dump_json(exclude_none=True) + (await asyncio.to_thread(files.digest) if files else "")
    return Idempotency(hashlib.sha256(key.encode()).hexdigest(), hashlib.sha256(content.encode()).hexdigest())


async def _wait(
    request: Request, job: StoredJob, caller: Caller, seconds: float, *, patient: bool, cancel_on_hang_up: bool
) -> StoredJob:
    service = service_of(request)
    waiting = asyncio.create_task(service.wait(job, caller, seconds, patient=patient))
    hang_up = asyncio.ensure_future(request.receive())  # The body has been read, so nothing else can come.
    try:
        await asyncio.wait([waiting, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if waiting.done():
            return waiting.result()
    finally:
        waiting.cancel()
        hang_up.cancel()
    if cancel_on_hang_up:  # Nobody knows the job's id, so nobody could ever fetch it.
        with suppress(NoSuchJob, Unreachable):
            await service.queue.cancel(job.id, caller)
            log.info("job %s cancelled: its client hung up", job.id)
    return job


async def _picture(request: Request, job: StoredJob, caller: Caller) -> Response:
    url = job_url(request, job)
    if job.status == "succeeded":
        return await grid_response(request, job.id, caller)
    if job.status == "failed":
        raise Problem(500, f"the job failed: {job.error}", instance=url)
    if job.status == "canceled":
        raise Problem(409, "the job was cancelled", instance=url)
    raise Problem(504, f"the job outlasted the wait; it goes on at {url}", instance=url)
