"""Carry jobs from Redis to the engines, and results back, on a thread that the engines never wait for."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from denoised.jobs.scripts import Unreachable
from denoised.jobs.shift import Claim, Report, Shift, Verdict
from denoised.worker.appetite import appetites
from denoised.worker.holding import Holding
from denoised.worker.served import ServedModel

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.1
RETRY_SECONDS = 0.25
LAST_REPORT_SECONDS = 5


class Courier:
    def __init__(
        self,
        shift: Shift,
        models: Sequence[ServedModel],
        admit: Callable[[Holding], None],
        make_room: Callable[[Exception], None],
    ) -> None:
        """`make_room` returns if the error is a lack of memory, and otherwise raises it."""
        self._shift, self._models, self._admit, self._make_room = shift, models, admit, make_room
        self.held: dict[str, Holding] = {}
        self.busy_since: float | None = None
        self._bell = threading.Event()
        self._may_claim = self._stopping = False
        self._reported_at = 0.0
        self._reported_totals: Counter[str] = Counter()

    def wake(self) -> None:
        """There may be images to deliver, or jobs to claim."""
        self._may_claim = True
        self._bell.set()

    def stop(self) -> None:
        self._stopping = True
        self._bell.set()

    def run(self) -> None:
        while not self._stopping:
            self._bell.wait(REPORT_SECONDS if self.held else None)
            self._bell.clear()
            self.busy_since = time.monotonic()
            try:
                if self._may_claim and not self._stopping:  # First, so that the engines work while PNGs are made.
                    self._may_claim = False
                    self._claim()
                self._report_progress()
            except Unreachable:
                time.sleep(RETRY_SECONDS)  # The engines go on, and nothing is forgotten until Redis has it.
            except (RuntimeError, MemoryError) as error:
                self._make_room(error)
            self.busy_since = None
        self._hand_everything_back()

    def _report_progress(self) -> None:
        all_due = time.monotonic() - self._reported_at >= REPORT_SECONDS
        if all_due:
            self._reported_at = time.monotonic()
        self._report([holding for holding in self.held.values() if all_due or holding.has_images])

    def _report(self, holdings: list[Holding], hand_back: bool = False) -> None:
        if not holdings:
            return
        reports = [holding.report(hand_back) for holding in holdings]
        totals = sum((Counter(model.engine.totals) for model in self._models), Counter[str]())
        verdicts = self._shift.report(reports, totals - self._reported_totals)
        self._reported_totals = totals
        for holding, report, verdict in zip(holdings, reports, verdicts, strict=True):
            holding.delivered(report, verdict)
            if verdict is Verdict.OVER:
                del self.held[holding.claim.id]
                self.wake()
                log.info("job %s %s", holding.claim.id, _outcome(holding, report))

    def _claim(self) -> None:
        for model in self._models:
            if any(holding.alone for holding in self.held.values()):
                return
            tasks = [holding.task for holding in self.held.values() if holding.model is model]
            claims = self._shift.claim(model.offer, *appetites(tasks, model.engine.batch), busy=bool(self.held))
            holdings = [holding for claim in claims if (holding := self._hold(model, claim))]
            if holdings and holdings[-1].alone:
                log.warning("job %s runs alone: workers have died holding it", holdings[-1].claim.id)
                self._clear_the_way_for(holdings[-1])
            for holding in holdings:
                self._admit(holding)
            if claims:
                self.wake()

    def _clear_the_way_for(self, suspect: Holding) -> None:
        while others := [holding for holding in self.held.values() if holding is not suspect]:
            if self._stopping:
                return
            self.busy_since = time.monotonic()  # Waiting for Redis is no hang.
            self._try_to_hand_back(others)

    def _hold(self, model: ServedModel, claim: Claim) -> Holding | None:
        if stale := self.held.pop(claim.id, None):  # Taken from this worker, and now back with it.
            stale.task.dropped = True
        try:
            holding = self.held[claim.id] = Holding(model, claim)
            return holding
        except (ValueError, KeyError, OSError) as error:
            log.error("job %r has a malformed payload: %r", claim.id, error)
            refusal = Report(claim, error="its payload in the queue is malformed")
        except (RuntimeError, MemoryError) as error:
            self._make_room(error)
            refusal = Report(claim, hand_back=True)
        try:
            self._shift.report([refusal], {})
        except Unreachable:
            log.warning("job %r will be queued again when its lease lapses", claim.id)
        return None

    def _hand_everything_back(self) -> None:
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while self.held and time.monotonic() < deadline:
            self._try_to_hand_back(list(self.held.values()))
        if self.held:
            log.warning("could not hand back %d jobs; they resume when their leases lapse", len(self.held))

    def _try_to_hand_back(self, holdings: list[Holding]) -> None:
        try:
            self._report(holdings, hand_back=True)
        except Unreachable:
            time.sleep(RETRY_SECONDS)
        except (RuntimeError, MemoryError) as error:
            self._make_room(error)


def _outcome(holding: Holding, report: Report) -> str:
    if report.error:
        return f"failed: {report.error}"
    if report.images and not holding.task.images_left:
        return "drawn"
    return "handed back" if report.hand_back else "dropped: it was cancelled or given to another worker"
