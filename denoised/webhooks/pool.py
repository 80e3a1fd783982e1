"""The workers of one webhook queue."""

import time

from denoised.queue import deliveries
from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable
from denoised.queue.sweeper import Sweeper
from denoised.settings import Settings
from denoised.webhooks import delivery


def run_pool(settings: Settings, queue: str) -> None:
    connection = Connection(settings)
    connection.check_at_start()
    _wait_for_redis(connection)
    delivery.client()  # Before the workers are forked, so that they share its certificates.
    deliveries.run_workers(connection, queue, settings.webhook_workers)


def _wait_for_redis(connection: Connection) -> None:
    """RQ's workers ride out an outage, but die at once if they start in one."""
    sweeper = Sweeper(connection)
    while True:
        try:
            return connection.prepare()
        except Unreachable as error:
            sweeper.note_outage(error)
            time.sleep(1)
