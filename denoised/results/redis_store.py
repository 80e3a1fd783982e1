"""The store that keeps pictures in Redis, beside their jobs. Workers put them there with their reports."""

from contextlib import suppress

from denoised.jobs.job import StoredJob
from denoised.queue.api import ApiQueue, Caller
from denoised.queue.scripts import Unreachable


class RedisStore:
    def __init__(self, queue: ApiQueue) -> None:
        self._queue = queue

    async def download(
        self, job_id: str, caller: Caller, index: int | None = None
    ) -> tuple[StoredJob, list[bytes | None]]:
        """One image, or all those of a job that has ended."""
        job, *pngs = await self._queue.run_on_job("download", job_id, caller, index=index)
        return StoredJob.model_validate_json(job), pngs

    async def mark_delivered(self, job_id: str, index: int | None = None) -> None:
        """A job whose images have all been delivered may be evicted. If this is lost, it merely stays."""
        with suppress(Unreachable):
            await self._queue.run("delivered", id=job_id, index=index)

    async def preview(self, job_id: str, caller: Caller) -> tuple[StoredJob, bool, list[bytes | None]]:
        """Each image or its latest estimate, and whether those are current. Asking starts the previews."""
        job, current, *pngs = await self._queue.run_on_job("preview", job_id, caller)
        return StoredJob.model_validate_json(job), bool(current), pngs
