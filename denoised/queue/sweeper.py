"""The upkeep of Redis that every API and worker does at each heartbeat."""

import logging

from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable

log = logging.getLogger(__name__)

ABANDONED_MODEL_SECONDS = 24 * 3600


class Sweeper:
    """It logs an outage of Redis once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outage: type[Unreachable] | None = None

    def sweep(self) -> None:
        """Expire results, take jobs back from dead workers, and mend what was changed from outside."""
        settings = self._connection.settings
        recovered = self._connection.run(
            "sweep",
            replaced_model_seconds=settings.replaced_model_seconds,
            abandoned_model_seconds=ABANDONED_MODEL_SECONDS,
        )
        for job_id in recovered:
            log.warning("job %s lost its worker", job_id.decode(errors="replace"))
        self._connection.run("audit", heartbeat_ms=settings.heartbeat_seconds * 1000)
        self._outage = None

    def note_outage(self, error: Unreachable) -> None:
        if type(error) is not self._outage:
            log.warning("waiting for Redis: %s", error)
        self._outage = type(error)
