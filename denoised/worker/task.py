"""A job while a worker holds it."""

import math
import time
from collections import deque
from collections.abc import Mapping

lazy import numpy as np

from denoised.jobs.job import UNDRAWN
from denoised.jobs.request import ResolvedRequest, evaluations_per_step
from denoised.queue.worker import Claim
lazy from denoised.model.sampling.planes import Plane
lazy from denoised.model.sampling.row import Recipe, Row

MALFORMED = "its payload in the queue is malformed"
BACKLOG_BYTES = 16 * 2**20  # Of pixels that await delivery. Past it, a task's denoising waits.


class Task:
    """Each image moves from `unstarted` through `rows`, `denoised`, `downloading` and `decoded` to `unsent`."""

    def __init__(self, claim: Claim, request: ResolvedRequest, files: Mapping[str, bytes], weight: float = 1) -> None:
        """`files` are its inputs and saved states. `weight` is its pictures' area over that of the model's own."""
        self.claim, self.request, self.files = claim, request, files
        self.group = claim.queue  # Slots are shared among groups first, then among each one's tasks.
        self.evaluations_per_step, self.weight = evaluations_per_step(request.guidance_scale), weight
        self.slots_per_image = self.evaluations_per_step * max(weight, 1)

        # Written by the engine's thread. The I/O thread may read them at any time.
        self.recipe: Recipe | None = None  # None until its condition has been encoded.
        self.unstarted = deque(index for index, ready in enumerate(claim.ready) if ready == UNDRAWN)
        self.rows: dict[int, Row] = {}
        self.denoised: dict[int, Plane] = {}
        self.downloading = 0
        self.decoded: deque[tuple[int, np.ndarray]] = deque()  # The I/O thread takes them out.
        self.image_bytes = 0  # Of each of those.
        self.images_left = len(self.unstarted)  # To denoise.
        self.withheld: deque[int] = deque()  # By the safety checker. The I/O thread takes them out.
        self.evaluations_left = self.images_left * request.evaluations_per_image
        self.error: str | None = None
        self.lacks_memory = False  # To encode its condition here, so it is handed back.
        self.failed_allocations = 0
        self.last_served = 0
        self.share_of_turn = 0.0

        # Written by the I/O thread.
        self.unsent: dict[int, bytes] = {}
        self.runs_alone = claim.alone
        self.wants_previews = False
        self.saved_at = self.previewed_at = time.monotonic()
        self.dropped = False  # The engine then forgets the task.

    @property
    def work_left(self) -> int:
        return math.ceil(self.evaluations_left * self.weight)

    @property
    def needs_engine(self) -> bool:
        return not (self.dropped or self.error or self.lacks_memory) and self._has_images

    @property
    def _has_images(self) -> bool:
        return bool(self.images_left or self.denoised or self.downloading)

    @property
    def is_backlogged(self) -> bool:
        return len(self.decoded) * self.image_bytes > BACKLOG_BYTES

    @property
    def has_results(self) -> bool:
        """Whether there is something to report that a caller may be waiting for."""
        return bool(self.decoded or self.unsent or self.withheld or self.error or self.lacks_memory)

    def put(self, index: int, row: Row) -> None:
        """A row that has just begun, been restored or taken a step."""
        before = self.rows.get(index)
        self.evaluations_left -= (row.step - (before.step if before else 0)) * self.evaluations_per_step
        if row.done:
            self.denoised[index] = row.x
            self.images_left -= 1
            self.rows.pop(index, None)
        else:
            self.rows[index] = row
