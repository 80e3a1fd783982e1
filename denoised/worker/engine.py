"""Run one model's stages on what its scheduler picks. No I/O.

A stage changes its tasks only once its work is done, so one that runs out of memory loses nothing.
"""

import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from denoised.errors import UserError
from denoised.jobs.place import state_name
from denoised.model.codec import Decoding
from denoised.model.memory_errors import is_out_of_memory
from denoised.model.pipeline import Pipeline, explain_not_finite, with_kept_pixels
from denoised.model.sampling.planes import PlanePool, gather, places_by_pool
from denoised.model.sampling.row import begin
from denoised.model.sampling.saved_state import restore
from denoised.model.transfers import Fence
from denoised.worker.scheduler import Scheduler
from denoised.worker.task import MALFORMED, Task

log = logging.getLogger(__name__)

RATE_HALF_LIFE_SECONDS = 5
TRIES_OF_A_LARGE_PICTURE = 4
TOO_LARGE = "its worker has too little memory for a picture of this size; ask for a smaller width and height"


class Engine:
    """Images of different jobs, samplers and steps share each network call, and join and leave at any step."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.scheduler = pipeline, Scheduler(pipeline.batch)
        self.totals = {"evaluations": 0, "slots": 0}
        self.rate = 0.0  # Evaluations a second of late, while there was work.
        # One for each size, for as long as any row is in it. That of the model's own size stays.
        self._own_pool = PlanePool(pipeline.checkpoint.state_shape, pipeline.device)
        self._pools = WeakValueDictionary({self._own_pool.shape: self._own_pool})
        self._fence = Fence(pipeline.device)
        self._decodings: deque[tuple[Decoding, list[tuple[Task, int]]]] = deque()
        self._busy_since: float | None = None
        self._recent_evaluations = self._recent_seconds = 0.0

    def turn(self) -> bool:
        """One batch of each stage; for a latent model, one thing of one. Returns whether an image was finished."""
        self._busy_since = self._busy_since or time.monotonic()
        stepped = self._one_stage() if self.pipeline.has_costly_codec else self._every_stage()
        # A GPU has this turn's work while the last one's is waited for. Further ahead, new jobs would only wait longer.
        last_turn, self._fence = self._fence, Fence(self.pipeline.device)
        last_turn.wait()
        finished = self._collect()
        self.scheduler.forget_finished()
        self._account(stepped)
        return finished

    def _every_stage(self) -> Counter[Task]:
        for task in self.scheduler.to_encode():
            self._encode(task)
        stepped = self._denoise(self.scheduler.to_denoise())
        self._decode(self.scheduler.to_decode())
        return stepped

    def _one_stage(self) -> Counter[Task]:
        """An autoencoder can take longer than a step, and the worker's other models wait for the whole turn."""
        if to_decode := list(self.scheduler.to_decode())[:1]:
            with self._failing_if_too_large(to_decode):
                self._decode(Counter(to_decode))
        elif to_encode := self.scheduler.to_encode()[:1]:
            with self._failing_if_too_large(to_encode):
                self._encode(*to_encode)
        else:
            images = self.scheduler.to_denoise()
            with self._failing_if_too_large(list(images.elements())):
                return self._denoise(images)
        return Counter()

    @contextmanager
    def _failing_if_too_large(self, task_of_each_image: Collection[Task]) -> Iterator[None]:
        """A smaller batch cannot help one picture that is larger than the model's own, and it would stop all others."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            [task, *others] = task_of_each_image
            if others or task.weight <= 1 or not is_out_of_memory(error):
                raise
            task.failed_allocations += 1
            if task.failed_allocations < TRIES_OF_A_LARGE_PICTURE:
                raise
            task.error = TOO_LARGE

    def _encode(self, task: Task) -> None:
        try:
            task.recipe = self.pipeline.prepare(task.request, task.files)
        except UserError as error:
            task.error = str(error)
        except (ValueError, KeyError, OSError) as error:
            log.error("job %r does not fit its model: %r", task.claim.id, error)
            task.error = MALFORMED
        except (RuntimeError, MemoryError) as error:
            # Or it would come first in every turn, and stop the others.
            task.lacks_memory = is_out_of_memory(error) and task.weight <= 1
            raise

    def _denoise(self, images: Counter[Task]) -> Counter[Task]:
        """The images that began first go first, so that they finish one after another. Returns how many stepped."""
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
        return Counter(task for task, _, _ in picked)

    def _begin(self, task: Task, count: int) -> None:
        if count <= 0:
            return
        assert task.recipe is not None
        indices = list(itertools.islice(task.unstarted, count))
        shape = self.pipeline.state_shape(task.recipe)
        pool = self._pools.setdefault(shape, PlanePool(shape, self.pipeline.device))
        rows = begin(task.recipe, [task.request.seed_of(index) for index in indices], pool)
        for index, row in zip(indices, rows, strict=True):
            saved = task.files.get(state_name(index))
            task.put(index, restore(saved, row, self.pipeline.signature) if saved else row)
            task.unstarted.popleft()

    def _decode(self, images: Counter[Task]) -> None:
        picked = [(task, index) for task, count in images.items() for index in itertools.islice(task.denoised, count)]
        planes = [task.denoised[index] for task, index in picked]
        for places in places_by_pool(planes):
            decoding = self.pipeline.codec.decode(gather([planes[place] for place in places]))
            self._decodings.append((decoding, alike := [picked[place] for place in places]))
            for task, index in alike:
                task.downloading += 1
                del task.denoised[index]

    def _collect(self) -> bool:
        """Give their tasks the pictures that have reached the host. Returns whether there were any."""
        waiting = len(self._decodings)
        while self._decodings and self._decodings[0][0].download.fence.is_passed:
            decoding, images = self._decodings[0]
            decoded = with_kept_pixels(decoding.result(), [task.recipe for task, _ in images if task.recipe])
            withheld = [finite and self.pipeline.withholds(pixels) for pixels, finite in zip(*decoded, strict=True)]
            for (task, index), pixels, finite, is_withheld in zip(images, *decoded, withheld, strict=True):
                if not finite:
                    task.error = explain_not_finite(index, task.request.seed_of(index))
                elif is_withheld:
                    task.withheld.append(index)
                else:
                    task.decoded.append((index, pixels))
                    task.image_bytes = pixels.nbytes
                task.downloading -= 1
            self._decodings.popleft()
        return len(self._decodings) < waiting

    def _account(self, stepped: Counter[Task]) -> None:
        now = time.monotonic()
        seconds = now - (self._busy_since or now)
        self._busy_since = now if self.scheduler.tasks else None
        if not stepped:
            return
        evaluations = sum(count * task.evaluations_per_step for task, count in stepped.items())
        self.totals["evaluations"] += evaluations
        self.totals["slots"] += max(self.scheduler.batch, evaluations)
        kept = 0.5 ** (seconds / RATE_HALF_LIFE_SECONDS)
        self._recent_evaluations = self._recent_evaluations * kept + sum(
            count * task.evaluations_per_step * task.weight for task, count in stepped.items()
        )
        self._recent_seconds = self._recent_seconds * kept + seconds
        self.rate = self._recent_evaluations / self._recent_seconds
