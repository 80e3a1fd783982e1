"""The upkeep of Redis that every API and worker does at each heartbeat."""

import logging

from denoised.queue.connection import Connection

log = logging.getLogger(__name__)

ABANDONED_MODEL_SECONDS = 24 * 3600


def sweep(connection: Connection) -> None:
    """Expire results, take jobs back from dead workers, and mend what was changed from outside."""
    recovered = connection.run(
        "sweep",
        replaced_model_seconds=connection.settings.replaced_model_seconds,
        abandoned_model_seconds=ABANDONED_MODEL_SECONDS,
    )
    for job_id in recovered:
        log.warning("job %s lost its worker", job_id.decode(errors="replace"))
    connection.run("audit", heartbeat_ms=connection.settings.heartbeat_seconds * 1000)
