"""A job while a worker holds it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from denoised.model.row import Recipe, Row


class Task:
    """The engine writes `rows`, `finished` and the counts; another thread may read them at any time."""

    def __init__(
        self, group: str, recipe: Recipe, indices: Iterable[int], begin: Callable[[Sequence[int]], list[Row]]
    ) -> None:
        self.group = group  # Slots are shared among groups first, then among each one's tasks.
        self.recipe, self.begin = recipe, begin
        self.unstarted = deque(indices)
        self.rows: dict[int, Row] = {}
        self.finished: deque[tuple[int, Tensor]] = deque()
        self.images_left = len(self.unstarted)
        self.work_left = self.images_left * len(recipe.table) * recipe.evaluations
        self.dropped = False  # Set by the other thread; the engine then forgets the task.
        self.last_served = 0

    def take(self, count: int) -> list[tuple[int, Row]]:
        """The `count` images that started first, so that they finish one after another."""
        if fresh := [self.unstarted[i] for i in range(count - len(self.rows))]:
            for index, row in zip(fresh, self.begin(fresh), strict=True):
                self.rows[index] = row
                self.unstarted.popleft()
                self.work_left -= row.step * self.recipe.evaluations  # A resumed row is part of the way there.
        return list(self.rows.items())[:count]

    def put(self, index: int, row: Row) -> None:
        self.work_left -= self.recipe.evaluations
        if row.done:
            self.finished.append((index, row.x))
            self.images_left -= 1
            del self.rows[index]
        else:
            self.rows[index] = row
