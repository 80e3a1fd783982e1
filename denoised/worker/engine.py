"""Pick rows, step them, retire the finished ones. No I/O."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import count, repeat

from denoised.model.row import on_host
from denoised.model.step import Denoiser, step
from denoised.worker.task import Task

_RATE_MEMORY_SECONDS = 5


class Engine:
    """Images of different jobs, samplers and steps share each network call, and join and leave at any step."""

    def __init__(self, network: Denoiser, batch: int) -> None:
        self.network, self.batch, self.full_batch = network, batch, batch
        self.tasks: list[Task] = []
        self.totals = {"evaluations": 0, "slots": 0}
        self.rate = 0.0  # Evaluations a second of late, while there was work.
        self._clock = count()
        self._busy_since: float | None = None
        self._recent_evaluations = self._recent_seconds = 0.0

    def add(self, task: Task) -> None:
        task.last_served = next(self._clock)
        self.tasks.append(task)

    def turn(self) -> bool:
        """Advance one batch by one step. Returns whether an image was finished."""
        self._busy_since = self._busy_since or time.monotonic()
        shares = self._share_slots()
        picked = [(task, index, row) for task, images in shares.items() for index, row in task.take(images)]
        stepped = step(self.network, [row for _, _, row in picked]) if picked else []
        done = [i for i, row in enumerate(stepped) if row.done]
        for i, x in zip(done, on_host([stepped[i].x for i in done]), strict=True):
            stepped[i] = stepped[i]._replace(x=x)
        for (task, index, _), row in zip(picked, stepped, strict=True):
            task.put(index, row)
        self.tasks = [task for task in self.tasks if task.images_left and not task.dropped]
        self._account(sum(images * task.recipe.evaluations for task, images in shares.items()))
        return bool(done)

    def _share_slots(self) -> Counter[Task]:
        """Deal slots round the groups, and each group's round its tasks; whoever waited longest goes first."""
        groups: dict[str, list[Task]] = {}
        for task in sorted(self.tasks, key=lambda task: task.last_served):
            if not task.dropped:
                groups.setdefault(task.group, []).append(task)
        in_turn = sorted(groups.values(), key=lambda tasks: tasks[-1].last_served)
        shares: Counter[Task] = Counter()
        free = self.batch
        for task in _interleave(_interleave(repeat(task, task.images_left) for task in tasks) for tasks in in_turn):
            free -= task.recipe.evaluations
            if free < 0 and shares:
                break
            shares[task] += 1
            task.last_served = next(self._clock)
        return shares

    def _account(self, evaluations: int) -> None:
        now = time.monotonic()
        seconds, self._busy_since = now - (self._busy_since or now), now if self.tasks else None
        if not evaluations:
            return
        self.totals["evaluations"] += evaluations
        self.totals["slots"] += max(self.batch, evaluations)
        memory = 0.5 ** (seconds / _RATE_MEMORY_SECONDS)
        self._recent_evaluations = self._recent_evaluations * memory + evaluations
        self._recent_seconds = self._recent_seconds * memory + seconds
        self.rate = self._recent_evaluations / self._recent_seconds


def _interleave(streams: Iterable[Iterator[Task]]) -> Iterator[Task]:
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        if task := next(stream, None):
            yield task
            waiting.append(stream)
