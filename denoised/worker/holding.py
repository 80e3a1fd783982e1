"""A claimed job, and what Redis has yet to hear about it."""

import time

from denoised.jobs.shift import Claim, Report, Verdict
from denoised.model.row import freeze
from denoised.worker.served import ServedModel

SAVE_SECONDS = 4  # The most work that a dead worker loses.
PREVIEW_SECONDS = 0.2


class Holding:
    def __init__(self, model: ServedModel, claim: Claim) -> None:
        self.model, self.claim = model, claim
        self.order = claim.order()
        self.task = model.task(claim, self.order)
        self.alone = claim.alone
        self._unsent: dict[int, bytes] = {}
        self._error: str | None = None
        self._wants_previews = False
        self._saved_at = self._previewed_at = time.monotonic()

    @property
    def has_images(self) -> bool:
        return bool(self.task.finished or self._unsent)

    def report(self, hand_back: bool = False) -> Report:
        now = time.monotonic()
        # In this order, a row that finishes meanwhile is seen twice rather than never.
        rows = {index: row for index, row in self.task.rows.copy().items() if row.step}
        self._encode_finished()
        done = self.order.n * self.order.evaluations_per_image - self.task.work_left
        report = Report(self.claim, done, self._unsent, error=self._error, hand_back=hand_back)
        if hand_back or now - self._saved_at >= SAVE_SECONDS:
            # Only new progress counts: saving clears a job of suspicion.
            states = zip(rows, freeze(list(rows.values()), self.model.signature), strict=True)
            report.states = {i: state for i, state in states if state != self.claim.state(i)}
        if rows and self._wants_previews and now - self._previewed_at >= PREVIEW_SECONDS:
            previews = self.model.previews([row.estimate for row in rows.values()])
            report.previews = dict(zip(rows, previews, strict=True))
            self._previewed_at = now
        return report

    def delivered(self, report: Report, verdict: Verdict) -> None:
        if report.states:
            self._saved_at = time.monotonic()
        if report.states or report.images:
            self.alone = False  # It makes progress, so it is not what killed its workers.
        self._unsent = {}
        self._wants_previews = verdict is Verdict.PREVIEW
        self.task.dropped |= verdict is Verdict.OVER

    def _encode_finished(self) -> None:
        images = dict(self.task.finished.copy())
        for index, picture in self.model.pictures(images, self.order) if images else ():
            if picture:
                self._unsent[index] = picture
            else:
                self._error = (
                    f"the network gave NaN or infinity for image {index} (seed {self.order.seed_of(index)});"
                    " if it keeps doing so, serve the model with DENOISED_PRECISION=fp32"
                )
        for _ in images:  # Only now, so that running out of memory above loses none.
            self.task.finished.popleft()
