"""The bookkeeping of one attempt to deliver a webhook.

There are two queues, each with its own workers, so that slow receivers hold up only each other.
"""

import hashlib

import rq
from rq.timeouts import JobTimeoutException

from denoised.queue import layout
from denoised.queue.connection import Connection

TooSlow = JobTimeoutException


class AttemptFailed(Exception):
    """Makes RQ retry, or give up after the last gap."""


class Attempt:
    """The delivery that this RQ worker is running."""

    def __init__(self, connection: Connection, job_id: str, delivery_id: str, receiver: str, path: str) -> None:
        current = rq.get_current_job()
        assert current is not None
        self._connection, self._rq_job = connection, current
        self._ids = {"id": job_id, "delivery_id": delivery_id}
        path_digest = hashlib.sha256(path.encode()).hexdigest()[:16]
        self._route = {"receiver": receiver, "path": path_digest}

    def pass_on_if_slow(self) -> bool:
        """Returns whether it has gone to the slow queue, with the retries that it had left."""
        job = self._rq_job
        if job.origin == layout.SLOW_WEBHOOK_QUEUE or not self._connection.run("is_slow", **self._route):
            return False
        rq.Queue(layout.SLOW_WEBHOOK_QUEUE, self._connection.redis, serializer="json").enqueue_call(
            layout.DELIVERY_FUNCTION,
            kwargs=job.kwargs,
            description=job.description,
            job_id=job.id + layout.SLOW_SUFFIX,
            retry=rq.Retry(job.retries_left, layout.RETRY_GAPS) if job.retries_left else None,
            **layout.DELIVERY_OPTIONS,
        )
        return True

    def record(self, error: str | None, seconds: float, *, is_final: bool) -> str:
        """Returns the delivery's status."""
        if is_final:
            self._rq_job.retries_left = 0
        status = "delivered" if not error else "pending" if self._rq_job.retries_left else "failed"
        self._connection.run("attempted", **self._ids, **self._route, status=status, error=error, seconds=seconds)
        return status
