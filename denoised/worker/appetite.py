"""How much a worker claims: little enough to leave a backlog for others, yet always a short job."""

from collections.abc import Iterable

from denoised.jobs.shift import Appetite
from denoised.worker.task import Task

BATCHES_HELD = 2
SHORT_FACTOR = 4  # A job is short beside one with this many times its work left.


def appetites(tasks: Iterable[Task], batch: int) -> tuple[dict[str, Appetite], Appetite]:
    """For each queue that `tasks` come from, and for any other. Every queue gets an equal share."""
    queues: dict[str, list[Task]] = {}
    for task in tasks:
        if task.images_left:
            queues.setdefault(task.group, []).append(task)
    known = {queue: _appetite(held, batch / len(queues)) for queue, held in queues.items()}
    return known, _appetite([], batch / (len(queues) + 1))


def _appetite(held: list[Task], slots: float) -> Appetite:
    needed, room, short = max(round(slots), 1), max(round(BATCHES_HELD * slots), 1), 0
    # Only jobs of about its own size or smaller can keep a job out.
    for task in sorted(held, key=lambda task: task.work_left):
        if room > 0:
            short = task.work_left // SHORT_FACTOR
        needed, room = needed - task.images_left, room - task.images_left
    return Appetite(needed, room, short)
