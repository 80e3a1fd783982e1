"""Who gets which slots of a batch, and how much more to claim. No tensors and no I/O."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from denoised.queue.worker import ClaimLimits
from denoised.worker.task import Task

BATCHES_HELD = 2  # More would leave no backlog for other workers.
LEAST_SHARE_OF_A_TURN = 1 / 8  # However small the picture, a step reads all the weights.
SHORT_FACTOR = 4  # A job is short beside one with this many times its work left.


class Scheduler:
    """Each stage gets at most one batch in a turn, so no job can stall the others."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.tasks: list[Task] = []
        self._clock = itertools.count()

    def add(self, task: Task) -> None:
        task.last_served = next(self._clock)
        self.tasks.append(task)

    @property
    def has_work(self) -> bool:
        """False while every task waits for its pictures to be delivered."""
        return any(
            not task.is_backlogged or task.denoised or task.downloading or not task.needs_engine for task in self.tasks
        )

    def forget_finished(self) -> None:
        self.tasks = [task for task in self.tasks if task.needs_engine]

    def to_encode(self) -> list[Task]:
        waiting = [task for task in self.tasks if task.recipe is None and task.needs_engine]
        return waiting[: self.batch]

    def to_denoise(self) -> Counter[Task]:
        """How many images of each task take a step. One always does, even if it needs more slots than there are."""
        images: Counter[Task] = Counter()
        free: float = self.batch
        largest = max((task.weight for task in self.tasks if task.images_left and not task.is_backlogged), default=1)
        for task in self._in_fair_order(lambda task: 0 if task.is_backlogged else task.images_left):
            free -= task.slots_per_image
            if free < 0 and images:
                break
            images[task] += 1
            # A job of smaller pictures keeps its place in the order until it has had as much work as the largest.
            task.share_of_turn += max(task.weight / largest, LEAST_SHARE_OF_A_TURN)
            if task.share_of_turn >= 1:
                task.share_of_turn, task.last_served = task.share_of_turn - 1, next(self._clock)
        return images

    def to_decode(self) -> Counter[Task]:
        """How many images of each task are decoded."""
        return Counter(itertools.islice(self._in_fair_order(lambda task: len(task.denoised)), self.batch))

    def _in_fair_order(self, images_of: Callable[[Task], int]) -> Iterator[Task]:
        """Each task once for each of its images: round the groups, and within a group round its tasks."""
        ready = [task for task in self.tasks if task.recipe is not None and task.needs_engine and images_of(task)]
        longest_waiting_first = sorted(ready, key=lambda task: task.last_served)
        groups = _by_group(longest_waiting_first).values()
        turns_of_each_group = [
            _round_robin(itertools.repeat(task, images_of(task)) for task in tasks)
            for tasks in sorted(groups, key=lambda tasks: tasks[-1].last_served)  # When the group was last served.
        ]
        return _round_robin(turns_of_each_group)


def claim_limits(held: Iterable[Task], batch: int) -> tuple[dict[str, ClaimLimits], ClaimLimits]:
    """For each queue that the held tasks came from, and for any other. Every queue gets an equal share."""
    queues = _by_group(task for task in held if task.images_left)
    known = {queue: _limits(tasks, slots=batch / len(queues)) for queue, tasks in queues.items()}
    return known, _limits([], slots=batch / (len(queues) + 1))


def _limits(held: list[Task], slots: float) -> ClaimLimits:
    images_held = sum(task.images_left for task in held)
    capacity = max(round(BATCHES_HELD * slots), 1)
    return ClaimLimits(
        to_fill_batch=max(round(slots), 1) - images_held,
        to_hold=capacity - images_held,
        short_work=_work_of_last_to_fit(held, capacity) // SHORT_FACTOR,
    )


def _work_of_last_to_fit(held: list[Task], capacity: int) -> int:
    """Fill the capacity with the shortest tasks first, and return the work left in the last one that takes part."""
    work = 0
    for task in sorted(held, key=lambda task: task.work_left):
        if capacity <= 0:
            break
        work, capacity = task.work_left, capacity - task.images_left
    return work


def _by_group(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    groups = defaultdict(list)
    for task in tasks:
        groups[task.group].append(task)
    return groups


def _round_robin(streams: Iterable[Iterator[Task]]) -> Iterator[Task]:
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        if task := next(stream, None):
            yield task
            waiting.append(stream)
