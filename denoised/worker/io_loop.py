"""Bring jobs from Redis to the engines, and results back, on a thread that the engines never wait for."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from denoised.jobs.card import Card
from denoised.queue.scripts import Unreachable
from denoised.queue.worker import Claim, Offer, Outcome, Report, WorkerQueue
from denoised.worker.engine import Engine
from denoised.worker.reports import acknowledge, make_report
from denoised.worker.scheduler import claim_limits
from denoised.worker.task import MALFORMED, Task

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.1
RETRY_SECONDS = 0.25
LAST_REPORT_SECONDS = 5


class ServedModel(NamedTuple):
    cards: Sequence[Card]
    engine: Engine

    @property
    def offer(self) -> Offer:
        return Offer(self.cards, self.engine.pipeline.precision, self.engine.rate)


class IOLoop:
    def __init__(
        self,
        queue: WorkerQueue,
        models: Sequence[ServedModel],
        save_seconds: float,
        admit: Callable[[Task, Engine], None],
        make_room: Callable[[Exception], None],
    ) -> None:
        """`make_room` returns if the error is a lack of memory, and otherwise raises it."""
        self._queue, self._models, self._save_seconds = queue, models, save_seconds
        self._admit, self._make_room = admit, make_room
        self.held: dict[Task, Engine] = {}
        self.busy_since: float | None = None
        self._woken = threading.Event()
        self._may_claim = self._stopping = False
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
        if self._may_claim and not self._stopping:  # First, so that the engines work while PNGs are made.
            self._may_claim = False
            for model in self._models:
                self._claim(model)
        all_due = time.monotonic() - self._reported_at >= REPORT_SECONDS
        if all_due:
            self._reported_at = time.monotonic()
        self._report([task for task in self.held if all_due or task.has_results])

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
        if claims:
            self.wake()

    def _hold(self, claim: Claim, engine: Engine) -> Task | None:
        for stale in [task for task in self.held if task.claim.id == claim.id]:
            stale.dropped = True  # It was taken from this worker, and is now back with it.
            del self.held[stale]
        try:
            task = Task(claim, claim.request())
        except ValueError as error:
            log.error("job %r has a malformed payload: %r", claim.id, error)
            try:
                self._queue.report([Report(claim, error=MALFORMED)], {})
            except Unreachable:
                log.warning("job %r will be queued again when its lease lapses", claim.id)
            return None
        self.held[task] = engine
        return task

    def _report(self, tasks: list[Task], hand_back: bool = False) -> None:
        if not tasks:
            return
        reports = [make_report(task, self.held[task].pipeline, self._save_seconds, hand_back) for task in tasks]
        totals = sum((Counter(model.engine.totals) for model in self._models), Counter[str]())
        outcomes = self._queue.report(reports, totals - self._reported_totals)
        self._reported_totals = totals
        for task, report, outcome in zip(tasks, reports, outcomes, strict=True):
            acknowledge(task, report, outcome)
            if outcome is Outcome.OVER:
                del self.held[task]
                self.wake()
                log.info("job %s %s", task.claim.id, _how_it_ended(task, report))

    def _hand_back(self, tasks: list[Task]) -> None:
        self._attempt(lambda: self._report(tasks, hand_back=True))

    def _hand_back_all_but(self, kept: Task) -> None:
        while len(self.held) > 1 and not self._stopping:
            self.busy_since = time.monotonic()  # So that the watchdog does not take an outage for a hang.
            self._hand_back([task for task in self.held if task is not kept])


def _how_it_ended(task: Task, report: Report) -> str:
    if report.error:
        return f"failed: {report.error}"
    if report.images and not task.images_left:
        return "drawn"
    return "handed back" if report.hand_back else "dropped: it was cancelled or given to another worker"
