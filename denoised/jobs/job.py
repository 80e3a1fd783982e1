"""A job as its caller sees it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, Json, field_validator

from denoised.jobs.request import ResolvedRequest

UNDRAWN, DRAWN, WITHHELD = "012"

Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
STATUS_OF_RQ: dict[str, Status] = {
    "queued": "queued",
    "started": "running",
    "finished": "succeeded",
    "failed": "failed",
    "canceled": "canceled",
}


class Delivery(BaseModel):
    """How a job's webhook is going. The URL is left out, as it may hold a secret."""

    status: Literal["waiting", "pending", "delivered", "failed"] = Field(
        "waiting", description="`waiting` for the job to end; `pending` while attempts remain."
    )
    attempts: int = 0
    error: str | None = Field(None, description="Why the last attempt failed.")

    @field_validator("error")
    @classmethod
    def _empty_is_none(cls, error: str | None) -> str | None:
        return error or None


class StoredJob(BaseModel):
    """What Redis reports of a job."""

    id: str
    rq_status: str = Field(alias="status")
    request: Json[ResolvedRequest]
    metadata: Json[dict[str, Any]] | None = None
    webhook: Delivery | None = None
    token: str
    ready: str  # UNDRAWN, DRAWN or WITHHELD for each image.
    done: int
    total: int
    attempts: int = 0
    error: str = ""
    position: int | None = None
    eta: float | None = None
    waiting_for: str | None = None
    created: float
    started: float | None = None
    ended: float | None = None
    expires: float | None = None

    @property
    def status(self) -> Status:
        return STATUS_OF_RQ[self.rq_status]

    def seed_of(self, index: int) -> int:
        return self.request.seed_of(index)


class Progress(BaseModel):
    """Network evaluations over all images. It never goes back."""

    done: int
    total: int
    fraction: float


class Image(BaseModel):
    index: int
    seed: int
    url: str


class Links(BaseModel):
    """These carry a token that reads this job alone, so they work without a key."""

    job: str
    events: str
    preview: str
    grid: str
    zip: str


class Job(BaseModel):
    id: str
    status: Status
    request: ResolvedRequest
    progress: Progress
    queue_position: int | None = Field(description="1 is next. Short jobs may go sooner.")
    eta_seconds: float | None
    waiting_for: str | None = Field(description="What holds the job up, such as a worker that it needs.")
    attempts: int
    images: list[Image] = Field(description="The finished ones.")
    withheld: list[int] = Field(description="The indices of those that the model's safety checker has withheld.")
    seeds: list[int] = Field(description="Of every image, finished or not.")
    grid_columns: int = Field(description="Of the preview, and of the grid of a job that succeeded.")
    urls: Links
    metadata: dict[str, Any] | None
    webhook: Delivery | None
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
