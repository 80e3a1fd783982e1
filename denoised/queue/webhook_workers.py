"""RQ's own workers, as a pool for one webhook queue."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

import rq
from redis import Redis
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.utils import import_attribute
from rq.worker import SimpleWorker
from rq.worker_pool import WorkerPool

from denoised.outage import Outage
from denoised.queue import layout
from denoised.queue.connection import Connection
from denoised.queue.deliveries import AttemptFailed
from denoised.queue.scripts import Unreachable, reaching_redis


def run_pool(connection: Connection, queue: str) -> None:
    """Until SIGTERM or SIGINT."""
    pool = WorkerPool(
        [queue], connection.redis, connection.settings.webhook_workers, _Worker, JSONSerializer, _Delivery
    )
    logging.getLogger("rq.worker").setLevel(logging.WARNING)
    pool.start(logging_level="WARNING")


class _Delivery(Job):
    """It calls our function and no callbacks, whatever has been written to Redis."""

    @property
    def func(self) -> Callable[..., Any]:
        return import_attribute(layout.DELIVERY_FUNCTION)

    def restore(self, raw_data: dict[bytes, bytes]) -> None:
        super().restore({k: v for k, v in raw_data.items() if b"callback" not in k and k != b"webhooks"})


class _Worker(SimpleWorker):
    def __init__(self, queues: list[rq.Queue], connection: Redis, **options: Any) -> None:
        _wait_until_writable(connection)
        # By default, it would look for a dead worker's deliveries only every ten minutes.
        super().__init__(queues, connection=connection, **options, maintenance_interval=5, worker_ttl=20)

    def unsubscribe(self) -> None:
        """RQ 3.1's can wait a minute for its listening thread, which ends with the process anyway."""

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        if exc_info[0] is not AttemptFailed:  # That has been logged, and needs no traceback.
            super().handle_exception(job, *exc_info)


def _wait_until_writable(redis: Redis) -> None:
    """A worker that starts while Redis is away or full dies, and the pool starts another each second."""
    for number in (signal.SIGINT, signal.SIGTERM):  # A fork has the pool's handlers.
        signal.signal(number, signal.SIG_DFL)
    outage = Outage("Redis")
    while True:
        with outage.trying(Unreachable), reaching_redis():
            redis.set("denoised:writable", 1, px=1)
            return
        time.sleep(1)
