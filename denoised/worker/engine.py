"""Run one model's stages on what its scheduler picks. No I/O.

A stage changes its tasks only once its work is done, so one that runs out of memory loses nothing.
"""

import itertools
import logging
import time
from collections import Counter

import torch

from denoised.jobs.place import state_name
from denoised.model.pipeline import Pipeline, explain_not_finite
from denoised.model.runtime.devices import is_out_of_memory
from denoised.model.sampling.row import restore
from denoised.worker.scheduler import Scheduler
from denoised.worker.task import MALFORMED, Task

log = logging.getLogger(__name__)

RATE_HALF_LIFE_SECONDS = 5


class Engine:
    """Images of different jobs, samplers and steps share each network call, and join and leave at any step."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.scheduler = pipeline, Scheduler(pipeline.batch)
        self.totals = {"evaluations": 0, "slots": 0}
        self.rate = 0.0  # Evaluations a second of late, while there was work.
        self._busy_since: float | None = None
        self._recent_evaluations = self._recent_seconds = 0.0

    def turn(self) -> bool:
        """One batch of each stage. Returns whether an image was finished."""
        self._busy_since = self._busy_since or time.monotonic()
        for task in self.scheduler.to_encode():
            self._encode(task)
        evaluations = self._denoise(self.scheduler.to_denoise())
        decoded = self._decode(self.scheduler.to_decode())
        self.scheduler.forget_finished()
        self._account(evaluations)
        return decoded > 0

    def _encode(self, task: Task) -> None:
        try:
            task.recipe = self.pipeline.prepare(task.request, task.files)
        except (ValueError, KeyError, OSError) as error:
            log.error("job %r does not fit its model: %r", task.claim.id, error)
            task.error = MALFORMED
        except (RuntimeError, MemoryError) as error:
            task.lacks_memory = is_out_of_memory(error)  # Or it would come first in every turn, and stop the others.
            raise

    def _denoise(self, images: Counter[Task]) -> int:
        """The images that began first go first, so that they finish one after another. Returns the evaluations."""
        for task, count in images.items():
            self._begin(task, count - len(task.rows))
        picked = [
            (task, index, row)
            for task, count in images.items()
            for index, row in itertools.islice(task.rows.items(), count)
        ]
        stepped = self.pipeline.step([row for _, _, row in picked]) if picked else []
        for (task, index, _), row in zip(picked, stepped, strict=True):
            task.put(index, row)
        return sum(task.slots_per_image for task, _, _ in picked)

    def _begin(self, task: Task, count: int) -> None:
        if count <= 0:
            return
        assert task.recipe is not None
        indices = list(itertools.islice(task.unstarted, count))
        rows = self.pipeline.begin(task.recipe, [task.request.seed_of(index) for index in indices])
        for index, row in zip(indices, rows, strict=True):
            saved = task.files.get(state_name(index))
            task.put(index, restore(saved, row, self.pipeline.signature) if saved else row)
            task.unstarted.popleft()

    def _decode(self, images: Counter[Task]) -> int:
        picked = [(task, index) for task, count in images.items() for index in itertools.islice(task.denoised, count)]
        if not picked:
            return 0
        states = torch.stack([task.denoised[index] for task, index in picked])
        decoded = self.pipeline.decode(states, [task.recipe for task, _ in picked if task.recipe])
        for (task, index), pixels, finite in zip(picked, *decoded, strict=True):
            if finite:
                task.decoded.append((index, pixels))
                task.image_bytes = pixels.nbytes
            else:
                task.error = explain_not_finite(index, task.request.seed_of(index))
            del task.denoised[index]
        return len(picked)

    def _account(self, evaluations: int) -> None:
        now = time.monotonic()
        seconds = now - (self._busy_since or now)
        self._busy_since = now if self.scheduler.tasks else None
        if not evaluations:
            return
        self.totals["evaluations"] += evaluations
        self.totals["slots"] += max(self.scheduler.batch, evaluations)
        kept = 0.5 ** (seconds / RATE_HALF_LIFE_SECONDS)
        self._recent_evaluations = self._recent_evaluations * kept + evaluations
        self._recent_seconds = self._recent_seconds * kept + seconds
        self.rate = self._recent_evaluations / self._recent_seconds
