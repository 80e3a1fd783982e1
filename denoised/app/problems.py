"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from denoised.errors import UserError
from denoised.jobs.resolving import VersionGone
from denoised.jobs.validation import explain
from denoised.queue.api import DamagedJob, NoSuchJob
from denoised.queue.scripts import Unreachable
from denoised.results.store import ObjectMissing, OtherStore, StoreUnavailable

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    instance: str | None = None  # The job's URL, if there is a job.


class Problem(HTTPException):
    def __init__(self, status: int, detail: str, *, retry_after: int | None = None, instance: str | None = None):
        super().__init__(status, detail, {"Retry-After": str(retry_after)} if retry_after else None)
        self.instance = instance


def respond(
    status: int, detail: str, headers: Mapping[str, str] | None = None, instance: str | None = None
) -> Response:
    text = detail.encode(errors="backslashreplace").decode()
    document = ProblemDocument(title=HTTPStatus(status).phrase, status=status, detail=text, instance=instance)
    return Response(document.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """OpenAPI entries for these problems, and for those that any route can give."""
    content = {MEDIA_TYPE: {"schema": ProblemDocument.model_json_schema()}}
    return {s: {"description": HTTPStatus(s).phrase, "content": content} for s in (*statuses, 401, 403, 413, 422, 503)}


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=404 | 405) if not isinstance(error, Problem):
            detail = f"there is no {request.method} {request.url.path:.100}; try POST /v1/generate, or see /docs"
            return respond(error.status_code, detail, error.headers)
        case HTTPException():
            return respond(error.status_code, error.detail, error.headers, getattr(error, "instance", None))
        case RequestValidationError():
            return respond(422, explain(error.errors()))
        case VersionGone():
            return respond(409, str(error))
        case UserError():
            return respond(422, str(error))
        case NoSuchJob():
            return respond(404, "there is no such job; it may have expired or been deleted")
        case DamagedJob():
            return respond(410, "the job's record in Redis is damaged; delete it, and submit it again")
        case ObjectMissing():
            log.error("the result store has lost %r", str(error))
            return respond(410, "the picture is missing from the result store; post the job's request to draw it again")
        case OtherStore():
            return respond(410, error.public_cause)
        case Unreachable() | StoreUnavailable():
            return respond(503, f"{error.public_cause}; try again", {"Retry-After": "1"})
        case ClientDisconnect():
            return respond(400, "the client hung up")
    return respond(500, "an unexpected error; the server's log has the details")


def install(app: FastAPI) -> None:
    kinds = (
        HTTPException,
        RequestValidationError,
        UserError,
        NoSuchJob,
        DamagedJob,
        ObjectMissing,
        Unreachable,
        StoreUnavailable,
        ClientDisconnect,
        Exception,
    )
    for kind in kinds:
        app.add_exception_handler(kind, _handle)
