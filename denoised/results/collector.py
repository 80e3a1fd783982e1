"""Delete from a store what its jobs have let go of, and what a crash left in it."""

import itertools
import logging
import time

from denoised.queue.connection import Connection
from denoised.results.storage import UPLOADER, ObjectName
from denoised.results.store import Store

log = logging.getLogger(__name__)

DELETED_AT_ONCE = 500
CHECKED_AT_ONCE = 100
UPLOAD_GRACE_SECONDS = 3600  # An upload is stored before its job exists.


def empty_trash(connection: Connection, store: Store) -> None:
    """A name leaves the trash only once its object is gone, so an interruption leaks nothing."""
    names: list[str] = []
    while trash := connection.run("trash", store=store.id, deleted=names, limit=DELETED_AT_ONCE):
        names = [name.decode(errors="replace") for name in trash]
        if ours := [name for name in names if ObjectName.parse(name)]:
            store.delete(ours)
        if len(names) < DELETED_AT_ONCE:
            connection.run("trash", store=store.id, deleted=names, limit=0)
            return


def collect_orphans(connection: Connection, store: Store) -> None:
    """Put into the trash the objects that were written and never committed. Other files are left alone."""
    connection.run("identify", id=connection.deployment_id)  # In case Redis has lost it.
    latest_upload = time.time() - UPLOAD_GRACE_SECONDS
    candidates = (
        {"name": str(name), "job_id": name.job_id, "writer": name.writer}
        for name in filter(None, map(ObjectName.parse, store.names()))
        if name.deployment_id == connection.deployment_id
        and (name.writer != UPLOADER or name.written_at < latest_upload)
    )
    orphans = 0
    while some := list(itertools.islice(candidates, CHECKED_AT_ONCE)):
        orphans += connection.run("collect", store=store.id, objects=some)
    if orphans:
        log.info("collecting %d stored objects that no job names", orphans)
