"""A job's pictures: one, all on a sheet, all in a zip, or as they stand."""

import asyncio
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path, Request
from fastapi.responses import Response
from starlette.background import BackgroundTask

from denoised.app.problems import Problem, documented
from denoised.app.routes.jobs import JobId
from denoised.app.service import service_of
from denoised.jobs.job import StoredJob
from denoised.jobs.request import MAX_IMAGES
from denoised.pictures import png
from denoised.queue.api import Caller
from denoised.queue.changes import ENDED, PREVIEWED
from denoised.results import packaging

router = APIRouter(tags=["Pictures"], responses=documented(404, 409))

PREVIEW_WAIT_SECONDS = 2


def _answers(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


@router.get("/v1/jobs/{id}/images/{index}.png", **_answers("image/png"))
async def read_image(request: Request, job_id: JobId, index: Annotated[int, Path(ge=0)]) -> Response:
    """One image, as soon as it is done."""
    service = service_of(request)
    job, [picture] = await service.results.download(job_id, service.keys.reader(request), min(index, MAX_IMAGES))
    if index >= len(job.ready):
        raise Problem(404, f"the job's images are numbered 0 to {len(job.ready) - 1}")
    if picture is None:
        raise _not_drawn(job, f"image {index} is not drawn")
    return _file(request, job, picture, f"{job.seed_of(index)}.png", index)


@router.get("/v1/jobs/{id}/grid.png", **_answers("image/png"))
async def read_grid(request: Request, job_id: JobId) -> Response:
    """The images of a job that has ended, on one sheet."""
    return await grid_response(request, job_id, service_of(request).keys.reader(request))


@router.get("/v1/jobs/{id}/images.zip", **_answers("application/zip"))
async def read_zip(request: Request, job_id: JobId) -> Response:
    """The images of a job that has ended, each as `<seed>.png`."""
    job, pictures = await _all_images(request, job_id, service_of(request).keys.reader(request))
    return _file(request, job, await asyncio.to_thread(packaging.archive, job, pictures), f"{job.id}.zip")


@router.get("/v1/jobs/{id}/preview.png", **_answers("image/png"))
async def read_preview(request: Request, job_id: JobId) -> Response:
    """The current estimate of the grid. Images that have not started are grey."""
    service = service_of(request)
    caller = service.keys.reader(request)
    with service.changes.watch(job_id, PREVIEWED, ENDED) as watch:
        job, current, pictures = await service.results.preview(job_id, caller)
        if not current:
            await watch.wait(PREVIEW_WAIT_SECONDS)
            job, _, pictures = await service.results.preview(job_id, caller)
    if known := next(filter(None, pictures), None):
        grey = png.decode(known)
        grey[:] = np.iinfo(grey.dtype).max // 2
    elif card := next((c for c in await service.cards() if c.fingerprint == job.request["fingerprint"]), None):
        grey = png.quantise(np.full((card.height, card.width, card.channels), 0.5), card.bit_depth)
    else:
        raise _not_drawn(job, "there is nothing to preview")
    sheet = await asyncio.to_thread(packaging.preview, pictures, grey)
    return Response(sheet, headers={"Cache-Control": "no-store"}, media_type="image/png")


async def grid_response(request: Request, job_id: str, caller: Caller) -> Response:
    job, pictures = await _all_images(request, job_id, caller)
    sheet = pictures[0] if len(job.ready) == 1 else await asyncio.to_thread(packaging.grid, job, pictures)
    return _file(request, job, sheet, f"{job.seed_of(0)}.png" if len(job.ready) == 1 else f"{job.id}.png")


async def _all_images(request: Request, job_id: str, caller: Caller) -> tuple[StoredJob, dict[int, bytes]]:
    job, pictures = await service_of(request).results.download(job_id, caller)
    if not any(pictures):
        raise _not_drawn(job, "the images are not drawn")
    return job, {index: picture for index, picture in enumerate(pictures) if picture}


def _not_drawn(job: StoredJob, what: str) -> Problem:
    return Problem(409, f"{what}: the job is {job.status}", retry_after=None if job.ended else 1)


def _file(request: Request, job: StoredJob, content: bytes, name: str, index: int | None = None) -> Response:
    """Once it is sent, image `index`, or else the whole job, counts as downloaded."""
    headers = {"Cache-Control": "private, max-age=3600", "Content-Disposition": f'inline; filename="{name}"'}
    media_type = "image/png" if name.endswith(".png") else "application/zip"
    afterwards = BackgroundTask(service_of(request).results.mark_delivered, job.id, index)
    return Response(content, 200, headers, media_type, afterwards)
