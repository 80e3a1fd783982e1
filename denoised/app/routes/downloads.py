"""A job's pictures: one, all on a sheet, all in a zip, or as they stand."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, Annotated, Any

from fastapi import APIRouter, Path, Request
from fastapi.responses import Response, StreamingResponse

from denoised.app.problems import Problem, documented
from denoised.app.routes.jobs import JobId
from denoised.app.service import service_of
from denoised.app.streaming import consume, next_piece, stream, unless_hung_up
from denoised.jobs.job import DRAWN, UNDRAWN, WITHHELD, StoredJob
from denoised.jobs.place import Place
from denoised.jobs.request import MAX_IMAGES
from denoised.jobs.resolving import at_size
from denoised.pictures import png
from denoised.queue.api import Caller
from denoised.queue.changes import ENDED, PREVIEWED
from denoised.results import packaging, previews
from denoised.results.storage import PIECE_BYTES
from denoised.results.store import ObjectMissing

router = APIRouter(tags=["Pictures"], responses=documented(404, 409, 410))

PREVIEW_WAIT_SECONDS = 2
_CACHEABLE = "private, max-age=3600"
SMALL_SHEET_BYTES = 2 * 2**20  # Of the PNGs on it.

# A large sheet takes tens of megabytes, so they are made one at a time, and small ones do not wait for them.
_SMALL_SHEETS, _LARGE_SHEETS = ThreadPoolExecutor(2, "small-sheet"), ThreadPoolExecutor(1, "large-sheet")


def _answers(media_type: str, has_tag: bool = False) -> dict[str, Any]:
    unchanged = {304: {"description": "`If-None-Match` has its ETag"}} if has_tag else {}
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}} | unchanged}


@router.get("/v1/jobs/{id}/images/{index}.png", **_answers("image/png", has_tag=True))
async def read_image(request: Request, job_id: JobId, index: Annotated[int, Path(ge=0)]) -> Response:
    """One image, as soon as it is done."""
    service = service_of(request)
    job, places = await service.queue.locate(job_id, service.access.reader(request), min(index, MAX_IMAGES))
    if index >= len(job.ready):
        raise Problem(404, f"the job's images are numbered 0 to {len(job.ready) - 1}")
    if job.ready[index] == WITHHELD:
        raise Problem(409, f"the model's safety checker has withheld image {index}")
    if job.ready[index] == UNDRAWN:
        raise _not_drawn(job, f"image {index} is not drawn")
    return await _image(request, job, index, places)


@router.get("/v1/jobs/{id}/grid.png", **_answers("image/png", has_tag=True))
async def read_grid(request: Request, job_id: JobId) -> Response:
    """The images of a job that has ended, on one sheet of at most 4096×4096 pixels' area."""
    return await grid_response(request, job_id, service_of(request).access.reader(request))


@router.get("/v1/jobs/{id}/images.zip", **_answers("application/zip"))
async def read_zip(request: Request, job_id: JobId) -> Response:
    """The images of a job that has ended, each as `<seed>.png`."""
    service = service_of(request)
    job, places = await _all_images(request, job_id, service.access.reader(request))
    headers = _headers(job, f"{job.id}.zip")
    if length := packaging.archive_length(job, places):
        headers["Content-Length"] = str(length)
    return await _streamed(packaging.archive(job, service.storage.read(places)), headers, "application/zip")


@router.get("/v1/jobs/{id}/preview.png", **_answers("image/png"))
async def read_preview(request: Request, job_id: JobId) -> Response:
    """The current estimate of the grid, at most 1024 pixels across. Images that have not started are grey."""
    service = service_of(request)
    caller = service.access.reader(request)
    with service.changes.watch(job_id, PREVIEWED, ENDED) as watch:
        job, is_current, finished, estimates = await service.queue.preview(job_id, caller)
        if not is_current:
            await unless_hung_up(request, watch.wait(PREVIEW_WAIT_SECONDS))
            job, _, finished, estimates = await service.queue.preview(job_id, caller)
    card = next((card for card in await service.cards() if card.fingerprint == job.request.fingerprint), None)
    if not (card or finished or estimates):
        raise _not_drawn(job, "there is nothing to preview")
    sheet = previews.Preview(job, card and at_size(card, job.request), estimates)
    unread = sheet.lacking(finished)
    contents = await consume(request, _sheet_threads(unread), sheet.draw, service.storage.read(unread))
    return Response(contents, headers={"Cache-Control": "no-store"}, media_type="image/png")


async def grid_response(request: Request, job_id: str, caller: Caller) -> Response:
    job, places = await _all_images(request, job_id, caller)
    if len(job.ready) == 1:
        return await _image(request, job, 0, places)
    pictures = service_of(request).storage.read(places)
    file = await consume(request, _sheet_threads(places), partial(_spooled_grid, job, len(places)), pictures)
    headers = _headers(job, f"{job.id}.png") | {"Content-Length": str(file.tell())}
    return await _streamed(_pieces_of(file), headers, "image/png")


async def _image(request: Request, job: StoredJob, index: int, places: dict[int, Place]) -> Response:
    if index not in places:
        raise ObjectMissing(f"image {index} of job {job.id}")
    tag = f'"{job.id}-{index}"'  # An image never changes once it is drawn.
    headers = _headers(job, f"{job.seed_of(index)}.png") | {"ETag": tag, "Cache-Control": _CACHEABLE}
    known = request.headers.get("if-none-match", "")
    if request.method == "GET" and (tag in known or known.strip() == "*"):
        return Response(None, 304, headers)
    headers["Content-Length"] = str(places[index].length)
    return await _streamed(service_of(request).storage.pieces(places[index]), headers, "image/png")


async def _all_images(request: Request, job_id: str, caller: Caller) -> tuple[StoredJob, dict[int, Place]]:
    job, places = await service_of(request).queue.locate(job_id, caller)
    if job.ended and WITHHELD in job.ready and DRAWN not in job.ready:
        raise Problem(409, "the model's safety checker has withheld every picture; try another prompt or seed")
    if not job.ended or DRAWN not in job.ready:
        raise _not_drawn(job, "the images are not drawn")
    if len(places) < job.ready.count(DRAWN):
        raise ObjectMissing(f"some images of job {job.id}")
    return job, places


def _not_drawn(job: StoredJob, what: str) -> Problem:
    return Problem(409, f"{what}: the job is {job.status}", retry_after=None if job.ended else 1)


def _headers(job: StoredJob, name: str) -> dict[str, str]:
    """A job that failed may be requeued, and gain images."""
    caching = "no-store" if job.status == "failed" else _CACHEABLE
    return {"Cache-Control": caching, "Content-Disposition": f'inline; filename="{name}"'}


async def _streamed(pieces: Iterator[bytes], headers: dict[str, str], media_type: str) -> Response:
    first = await next_piece(pieces)  # Before the status is sent, so that a store that is away gives 503.
    if headers.get("Content-Length") == str(len(first)):
        return Response(first, 200, headers, media_type)
    return StreamingResponse(stream(first, pieces), 200, headers, media_type)


def _sheet_threads(places: dict[int, Place]) -> ThreadPoolExecutor:
    return _SMALL_SHEETS if sum(place.length for place in places.values()) <= SMALL_SHEET_BYTES else _LARGE_SHEETS


def _spooled_grid(job: StoredJob, count: int, pictures: packaging.Pictures) -> IO[bytes]:
    """A large one waits for its reader on disk."""
    file = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
    sheet = packaging.grid(job, count, pictures)
    try:
        png.write(sheet, file)
    except OSError as error:
        raise Problem(503, f"the server cannot write a temporary file ({error.strerror}); download the zip") from error
    return file


def _pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, PIECE_BYTES), b"")
