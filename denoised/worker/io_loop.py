"""Bring jobs from Redis to the engines, and results back, on a thread that the engines never wait for."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from denoised.jobs.card import Card
from denoised.jobs.place import INPUT_NAMES, STATE_PREFIX
from denoised.outage import Outage
from denoised.pictures.encoder import Encoder
from denoised.queue.scripts import Unreachable
from denoised.queue.worker import Claim, Offer, Outcome, Report, WorkerQueue
from denoised.results.storage import Storage
from denoised.results.store import ObjectMissing, StoreUnavailable
from denoised.worker.engine import Engine
from denoised.worker.reports import Draft, acknowledge, make_draft, store_files
from denoised.worker.scheduler import claim_limits
from denoised.worker.task import MALFORMED, Task

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.1
RETRY_SECONDS = 0.25
LAST_REPORT_SECONDS = 5
WRITERS = 8  # Jobs' objects are written side by side, so that a report waits for about one sync.


class ServedModel(NamedTuple):
    cards: Sequence[Card]
    engine: Engine
    tokenizers: bytes = b""

    @property
    def offer(self) -> Offer:
        return Offer(self.cards, self.engine.pipeline.precision, self.engine.rate, self.tokenizers)


class IOLoop:
    def __init__(
        self,
        queue: WorkerQueue,
        storage: Storage,
        models: Sequence[ServedModel],
        save_seconds: float,
        admit: Callable[[Task, Engine], None],
        make_room: Callable[[Exception], None],
    ) -> None:
        """`make_room` returns if the error is a lack of memory, and otherwise raises it."""
        self._queue, self._storage, self._models, self._save_seconds = queue, storage, models, save_seconds
        self._admit, self._make_room = admit, make_room
        self.held: dict[Task, Engine] = {}
        self.busy_since: float | None = None
        self._woken = threading.Event()
        self._may_claim = self._stopping = False
        self._encoder = Encoder()
        self._writers = ThreadPoolExecutor(WRITERS, "writer")
        self._uncommitted: list[Draft] = []  # Their files are stored, and Redis has yet to confirm them.
        self._store_outage = Outage("the result store")
        self._other_stores: set[str] = set()
        self._reported_at = 0.0
        self._reported_totals: Counter[str] = Counter()

    def wake(self) -> None:
        """There may be images to deliver, or jobs to claim."""
        self._may_claim = True
        self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    def run(self) -> None:
        while not self._stopping:
            self._woken.wait(REPORT_SECONDS if self.held else None)
            self._woken.clear()
            self.busy_since = time.monotonic()
            self._attempt(self._claim_and_report)
            self.busy_since = None
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while self.held and time.monotonic() < deadline:
            self._hand_back(list(self.held))
        if self.held:
            log.warning("could not hand back %d jobs; they resume when their leases lapse", len(self.held))

    def _attempt(self, action: Callable[[], None]) -> None:
        """After a failure the engines go on, and nothing is forgotten until Redis has it."""
        try:
            action()
        except Unreachable:
            time.sleep(RETRY_SECONDS)
        except (RuntimeError, MemoryError) as error:
            self._make_room(error)

    def _claim_and_report(self) -> None:
        self._commit()
        # First, so that the engines work while PNGs are made. Jobs that could not be delivered would pile up.
        if self._may_claim and not self._stopping and not (self._store_outage.is_on and self.held):
            self._may_claim = False
            for model in self._models:
                self._claim(model)
        all_due = time.monotonic() - self._reported_at >= REPORT_SECONDS
        if all_due:
            self._reported_at = time.monotonic()
        self._report([task for task in self.held if all_due or task.has_results])
        if self._store_outage.is_on:
            time.sleep(RETRY_SECONDS)

    def _claim(self, model: ServedModel) -> None:
        if any(task.runs_alone for task in self.held):
            return
        own = [task for task, engine in self.held.items() if engine is model.engine]
        claims = self._queue.claim(model.offer, *claim_limits(own, model.engine.scheduler.batch), busy=bool(self.held))
        tasks = [task for claim in claims if (task := self._hold(claim, model.engine))]
        if tasks and tasks[-1].runs_alone:
            log.warning("job %s runs alone: workers have died holding it", tasks[-1].claim.id)
            self._hand_back_all_but(tasks[-1])
        for task in tasks:
            self._admit(task, model.engine)
        if tasks:
            self.wake()

    def _hold(self, claim: Claim, engine: Engine) -> Task | None:
        for stale in [task for task in self.held if task.claim.id == claim.id]:
            stale.dropped = True  # It was taken from this worker, and is now back with it.
            del self.held[stale]
        if claim.store not in self._storage.stores and claim.store not in self._other_stores:
            self._other_stores.add(claim.store)
            log.warning("the API has another DENOISED_RESULTS_URL than this worker, so pictures go through Redis")
        try:
            request, (_, height, width) = claim.request(), engine.pipeline.checkpoint.shape
            task = Task(claim, request, self._read_files(claim), request.weight(width, height))
        except ValueError:  # Its message would quote the request, prompt and all.
            log.error("job %r has a malformed payload", claim.id)
            self._give_up(Report(claim, error=MALFORMED))
        except ObjectMissing:
            self._give_up(Report(claim, error="its upload is missing from the result store"))
        except StoreUnavailable as failure:
            self._store_outage.note(failure)
            self._give_up(Report(claim, hand_back=True))
        else:
            self.held[task] = engine
            return task
        return None

    def _read_files(self, claim: Claim) -> dict[str, bytes]:
        """Its inputs, and those of its saved states that can be had. An image without one starts again."""
        inputs = {name: place for name, place in claim.places.items() if name in INPUT_NAMES}
        states = {name: place for name, place in claim.places.items() if name.startswith(STATE_PREFIX)}
        with self._waiting_for_store():
            files = dict(self._storage.read(inputs))
            with suppress(ObjectMissing, StoreUnavailable):
                files.update(self._storage.read(states))
        return files

    def _give_up(self, report: Report) -> None:
        try:
            self._queue.report([report], {})
        except Unreachable:
            log.warning("job %r will be queued again when its lease lapses", report.claim.id)
        self.wake()

    def _report(self, tasks: list[Task], hand_back: bool = False) -> None:
        self._commit()
        held = [(task, self.held[task].pipeline) for task in tasks if task in self.held]
        drafts = [make_draft(task, pipeline, self._encoder, self._save_seconds, hand_back) for task, pipeline in held]
        if with_files := [draft for draft in drafts if draft.images or draft.states]:
            with self._waiting_for_store():
                list(self._writers.map(lambda draft: store_files(draft, self._storage), with_files))
        self._uncommitted = drafts
        self._commit()
        if drafts:
            self._store_outage.note(next((draft.failure for draft in drafts if draft.failure), None))

    def _commit(self) -> None:
        """The same reports are sent until Redis answers, so an outage writes no object twice."""
        if not self._uncommitted:
            return
        totals = sum((Counter(model.engine.totals) for model in self._models), Counter[str]())
        outcomes = self._queue.report([draft.report for draft in self._uncommitted], totals - self._reported_totals)
        drafts, self._uncommitted, self._reported_totals = self._uncommitted, [], totals
        for draft, outcome in zip(drafts, outcomes, strict=True):
            acknowledge(draft, outcome)
            if outcome is Outcome.OVER:
                del self.held[draft.task]
                self.wake()
                log.info("job %s %s", draft.task.claim.id, _how_it_ended(draft))

    @contextmanager
    def _waiting_for_store(self) -> Iterator[None]:
        """A store that hangs is no hang of ours: exiting would count against the jobs."""
        self.busy_since = None
        try:
            yield
        finally:
            self.busy_since = time.monotonic()

    def _hand_back(self, tasks: list[Task]) -> None:
        self._attempt(lambda: self._report(tasks, hand_back=True))

    def _hand_back_all_but(self, kept: Task) -> None:
        while len(self.held) > 1 and not self._stopping:
            self.busy_since = time.monotonic()  # So that the watchdog does not take an outage for a hang.
            self._hand_back([task for task in self.held if task is not kept])


def _how_it_ended(draft: Draft) -> str:
    if draft.report.error:
        return f"failed: {draft.report.error}"
    if (draft.images or draft.report.withheld) and not draft.task.images_left:
        return "drawn"
    return "handed back" if draft.report.hand_back else "dropped: it was cancelled or given to another worker"
