"""Reading, following, listing, cancelling and deleting jobs."""

import math
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel

from denoised.app.preferences import PREFER_PARAMETER, wait_seconds
from denoised.app.problems import documented
from denoised.app.service import service_of
from denoised.jobs.documents import document
from denoised.jobs.job import Job, StoredJob
from denoised.queue.api import Caller, DamagedJob, NoSuchJob
from denoised.queue.changes import MOVED, PREVIEWED

router = APIRouter(tags=["Jobs"], responses=documented(404, 410))

JobId = Annotated[str, Path(alias="id")]
LAST_EVENT_ID = "end"


class Page(BaseModel):
    jobs: list[Job]
    next: str | None


def job_response(request: Request, job: StoredJob, status: int = 200) -> Response:
    body = document(request.app.root_path, job).model_dump_json()
    return Response(body, status, {"Cache-Control": "no-store"}, "application/json")


@router.get("/v1/jobs/{id}", response_model=Job, openapi_extra={"parameters": [PREFER_PARAMETER]})
async def read_job(request: Request, job_id: JobId) -> Response:
    service = service_of(request)
    caller, seconds = service.access.reader(request), wait_seconds(request)
    job = await service.queue.read(job_id, caller)
    return job_response(request, await service.wait(job, caller, seconds) if seconds else job)


@router.get("/v1/jobs")
async def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    before: Annotated[float | None, Query(ge=0, le=1e11, description="Set by a page's `next`.")] = None,
) -> Page:
    """The caller's own jobs, newest first."""
    service = service_of(request)
    jobs, last = await service.queue.page(service.access.account(request).owner, limit, before)
    root_path = request.app.root_path
    following = None if last is None else f"{root_path}/v1/jobs?limit={limit}&before={last}"
    return Page(jobs=[document(root_path, job) for job in jobs], next=following)


@router.post("/v1/jobs/{id}/cancel", response_model=Job)
async def cancel_job(request: Request, job_id: JobId) -> Response:
    """Stop the job and keep its finished images. A job that has ended stays as it is."""
    service = service_of(request)
    return job_response(request, await service.queue.cancel(job_id, service.access.owner(request)))


@router.delete("/v1/jobs/{id}", status_code=204)
async def delete_job(request: Request, job_id: JobId) -> None:
    """Stop the job and remove it with its images."""
    service = service_of(request)
    await service.queue.delete(job_id, service.access.owner(request))


@router.get(
    "/v1/jobs/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}, 204: {"description": "The last event was seen"}},
)
async def follow_job(request: Request, job_id: JobId) -> Response:
    """Server-sent events that each carry the job, until it ends."""
    service = service_of(request)
    caller = service.access.reader(request)
    job = await service.queue.read(job_id, caller)
    if job.ended and request.headers.get("last-event-id") == LAST_EVENT_ID:
        return Response(status_code=204)  # The one answer after which EventSource stops reconnecting.
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(request, job, caller), headers=headers, media_type="text/event-stream")


async def _events(request: Request, first: StoredJob, caller: Caller) -> AsyncIterator[str]:
    sent = None
    with suppress(NoSuchJob, DamagedJob):
        async with aclosing(service_of(request).follow(first, caller, math.inf, MOVED, PREVIEWED)) as jobs:
            async for job in jobs:
                marker = f"id: {LAST_EVENT_ID}\n" if job.ended else ""
                yield (
                    ": heartbeat\n\n"
                    if job == sent
                    else f"{marker}data: {document(request.app.root_path, job).model_dump_json()}\n\n"
                )
                sent = job
