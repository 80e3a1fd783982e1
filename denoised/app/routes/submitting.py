"""POST /v1/generate and /v1/edit."""

import asyncio
import hashlib
import json
import logging
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from denoised.app import admission, uploads
from denoised.app.accounts import Account
from denoised.app.preferences import PREFER_PARAMETER, wait_seconds, wants_picture
from denoised.app.problems import Problem, documented
from denoised.app.routes.downloads import grid_response
from denoised.app.routes.jobs import job_response
from denoised.app.service import service_of
from denoised.app.streaming import unless_hung_up
from denoised.app.uploads import Files
from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.documents import job_url
from denoised.jobs.job import Job, StoredJob
from denoised.jobs.options import EditSubmission, GenerateSubmission, Submission
from denoised.jobs.request import GenerateRequest
from denoised.jobs.resolving import at_size, choose_card, resolve
from denoised.jobs.validation import validate
from denoised.queue.api import Caller, Idempotency, NoSuchJob
from denoised.queue.scripts import Unreachable
from denoised.results.packaging import check_grid_size

log = logging.getLogger(__name__)
router = APIRouter(tags=["Submit"])


def _operation(media_type: str, schema: dict[str, Any], required: bool) -> dict[str, Any]:
    idempotency = {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
    ended = {"model": Job, "description": "The job ended within the wait", "content": {"image/png": {}}}
    return {
        "status_code": 202,
        "response_model": Job,
        "responses": {200: ended} | documented(400, 404, 409, 410, 429, 500, 504),
        "openapi_extra": {
            "parameters": [PREFER_PARAMETER, idempotency],
            "requestBody": {"required": required, "content": {media_type: {"schema": schema}}},
        },
    }


@router.post("/v1/generate", **_operation("application/json", GenerateSubmission.model_json_schema(), False))
async def generate(request: Request) -> Response:
    """Queue new pictures. With `Accept: image/png` the answer is the picture itself."""
    account = service_of(request).access.account(request)
    body = await request.body()  # JSON whatever its declared type: `curl -d` calls it a form.
    try:
        fields = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise Problem(400, f'the body must be JSON, such as {{"n": 4}}: {error}') from error
    asked = _validate(request, GenerateSubmission, fields)
    return await _accept(request, account, asked, None)


@router.post("/v1/edit", **_operation("multipart/form-data", uploads.form_schema(), True))
async def edit(request: Request) -> Response:
    """Queue variations of `image`, or with a `mask`, repaint part of it."""
    account = service_of(request).access.account(request)
    async with uploads.form_of(request) as (fields, files):
        return await _accept(request, account, _validate(request, EditSubmission, fields), files)


def _validate[Fields: GenerateRequest](request: Request, kind: type[Fields], fields: object) -> Fields:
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


async def _accept(request: Request, account: Account, asked: Submission, files: Files | None) -> Response:
    service, caller = service_of(request), Caller(account.owner)
    as_picture, seconds = wants_picture(request), wait_seconds(request)
    idempotency = await _idempotency(request, asked, files)
    # A repeat gets its job even if its model has been replaced since.
    earlier = await service.queue.replayed(account.owner, idempotency) if idempotency else None
    job = earlier or await _submit(request, account, asked, files, idempotency, as_picture)

    waits = as_picture or seconds is not None
    if waits:
        seconds = service.settings.max_wait_seconds if seconds is None else seconds
        is_findable = bool(idempotency or asked.webhook)
        job = await _wait(request, job, caller, seconds, patient=as_picture, cancel_on_hang_up=not is_findable)
    if as_picture and job.status != "succeeded" and admission.is_kept_briefly(asked, idempotency, as_picture):
        await service.queue.keep(job.id, caller, service.settings.result_ttl_seconds)  # Its URL is the answer.
    if as_picture:
        response = await _picture(request, job, caller)
    else:
        response = job_response(request, job, 200 if waits and job.ended else 202)
    response.headers["Location"] = job_url(request.app.root_path, job)
    return response


async def _submit(
    request: Request,
    account: Account,
    asked: Submission,
    files: Files | None,
    idempotency: Idempotency | None,
    as_picture: bool,
) -> StoredJob:
    card, inputs = await _card(request, asked), dict[str, bytes]()
    sized = at_size(card, asked)
    if as_picture:
        check_grid_size(sized.width, sized.height, asked.n or 1)
    if files and isinstance(asked, EditSubmission):
        inputs, asked.repaint = await uploads.prepare(files, asked.repaint, sized)
    briefly = admission.is_kept_briefly(asked, idempotency, as_picture)
    resolved = resolve(asked, card)
    await service_of(request).prompts.check(resolved, card)
    return await admission.admit(service_of(request), account, resolved, card, inputs, asked, idempotency, briefly)


async def _idempotency(request: Request, asked: Submission, files: Files | None) -> Idempotency | None:
    key = request.headers.get("idempotency-key", "").strip(' "')
    if not key:
        return None
    content = asked.model_dump_json(exclude_none=True, exclude={"metadata"})
    content += "" if asked.metadata is None else json.dumps(asked.metadata, sort_keys=True)
    content += await asyncio.to_thread(files.digest) if files else ""
    return Idempotency(hashlib.sha256(key.encode()).hexdigest(), hashlib.sha256(content.encode()).hexdigest())


async def _wait(
    request: Request, job: StoredJob, caller: Caller, seconds: float, *, patient: bool, cancel_on_hang_up: bool
) -> StoredJob:
    service = service_of(request)
    try:
        return await unless_hung_up(request, service.wait(job, caller, seconds, patient=patient))
    except ClientDisconnect:
        if cancel_on_hang_up:  # Nobody knows the job's id, so nobody could ever fetch it.
            with suppress(NoSuchJob, Unreachable):
                await service.queue.cancel(job.id, caller)
                log.info("job %s cancelled: its client hung up", job.id)
        raise


async def _picture(request: Request, job: StoredJob, caller: Caller) -> Response:
    url = job_url(request.app.root_path, job)
    if job.status == "succeeded":
        return await grid_response(request, job.id, caller)
    if job.status == "failed":
        raise Problem(500, f"the job failed: {job.error}", instance=url)
    if job.status == "canceled":
        raise Problem(409, "the job was cancelled", instance=url)
    raise Problem(504, f"the job outlasted the wait; it goes on at {url}", instance=url)
