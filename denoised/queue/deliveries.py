"""Webhook deliveries as RQ sees them: the workers that run them, and each attempt's bookkeeping.

There are two queues, each with its own workers, so that slow receivers hold up only each other.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import rq
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import JobTimeoutException
from rq.utils import import_attribute
from rq.worker import SimpleWorker
from rq.worker_pool import WorkerPool

from denoised.queue import layout
from denoised.queue.connection import Connection

SLOW_PATHS = 3  # With this many slow paths, all of a receiver counts as slow.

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
        self._route = {"receiver": receiver, "path": path_digest, "most_paths": SLOW_PATHS}

    def pass_on_if_slow(self) -> bool:
        """Returns whether it has gone to the slow queue, with the retries that it had left."""
        job = self._rq_job
        if job.origin == layout.SLOW_WEBHOOK_QUEUE or not self._connection.run("is_slow", **self._route):
            return False
        rq.Queue(layout.SLOW_WEBHOOK_QUEUE, self._connection.redis, serializer="json").enqueue_call(
            layout.DELIVERY_FUNCTION,
            kwargs=job.kwargs,
            description=job.description,
            timeout=layout.DELIVERY_SECONDS,
            result_ttl=job.result_ttl,
            failure_ttl=job.failure_ttl,
            retry=rq.Retry(job.retries_left, layout.RETRY_GAPS) if job.retries_left else None,
        )
        return True

    def record(self, error: str | None, *, was_slow: bool, is_final: bool) -> None:
        if is_final:
            self._rq_job.retries_left = 0
        status = "delivered" if not error else "pending" if self._rq_job.retries_left else "failed"
        self._connection.run("attempted", **self._ids, **self._route, status=status, error=error, was_slow=was_slow)


class _Delivery(Job):
    @property
    def func(self) -> Callable[..., Any]:
        """Whatever the payload names, so that writing to Redis is no way to run code."""
        return import_attribute(layout.DELIVERY_FUNCTION)


class _Worker(SimpleWorker):
    """RQ's own worker. By default it would look for a dead worker's deliveries only every ten minutes."""

    def __init__(self, queues: list[rq.Queue], **options: Any) -> None:
        super().__init__(queues, **options, maintenance_interval=5, worker_ttl=20)

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        if exc_info[0] is not AttemptFailed:  # That has been logged, and needs no traceback.
            super().handle_exception(job, *exc_info)


def run_workers(connection: Connection, queue: str, workers: int) -> None:
    """Until SIGTERM or SIGINT."""
    pool = WorkerPool([queue], connection.redis, workers, _Worker, JSONSerializer, _Delivery)
    pool.start(logging_level="WARNING")
