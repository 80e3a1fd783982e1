"""What Redis has yet to hear about a task: its PNGs, saved states, previews and progress."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from denoised.jobs.place import state_name
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.row import Row, estimates_of
from denoised.model.sampling.saved_state import save_states
from denoised.pictures import png
from denoised.pictures.encoder import Encoder
from denoised.queue.worker import Outcome, Report
from denoised.results.storage import Storage
from denoised.results.store import StoreUnavailable
from denoised.worker.task import Task

PREVIEW_SECONDS = 0.2


@dataclass
class Draft:
    """A report, and the files that are stored before it is sent."""

    task: Task
    report: Report
    images: dict[str, bytes]
    states: dict[str, bytes] = field(default_factory=dict)
    failure: StoreUnavailable | None = None


def make_draft(task: Task, pipeline: Pipeline, encoder: Encoder, save_seconds: float, hand_back: bool = False) -> Draft:
    now, hand_back = time.monotonic(), hand_back or task.lacks_memory
    # The engine may move an image on meanwhile. One that is missed here is in the next report, or is drawn again.
    rows = {index: row for index, row in task.rows.copy().items() if row.step}
    error = task.error  # Before the images, so that those decoded before it are kept.
    if not task.unsent or error or hand_back:  # While the store is away the rest wait, which pauses the task.
        _make_pngs(task, pipeline, encoder)
    done = task.request.n * task.request.evaluations_per_image - task.evaluations_left
    report = Report(task.claim, done, withheld=list(task.withheld.copy()), error=error, hand_back=hand_back)
    draft = Draft(task, report, {str(index): picture for index, picture in task.unsent.items()})
    if rows and (hand_back or now - task.saved_at >= save_seconds):
        states = zip(map(state_name, rows), save_states(list(rows.values()), pipeline.signature), strict=True)
        # Any saved state resets the job's count of lost workers, so an unchanged one is left out.
        draft.states, task.saved_at = {name: state for name, state in states if state != task.files.get(name)}, now
    if rows and task.wants_previews and now - task.previewed_at >= PREVIEW_SECONDS:
        report.previews, task.previewed_at = _previews(rows, pipeline, task.request.n), now
    return draft


def store_files(draft: Draft, storage: Storage) -> None:
    """Images that cannot be stored wait for the next report. States that cannot are not worth waiting for."""
    report, claim = draft.report, draft.task.claim
    try:
        report.places = storage.write(storage.store_for(claim.store), claim.id, claim.execution, draft.images)
    except StoreUnavailable as failure:
        draft.images, draft.failure = {}, failure
        report.error, report.waiting_for = None, f"somewhere to keep its pictures: {failure.public_cause}"
        return
    with suppress(StoreUnavailable):
        store = storage.store_for_scratch(claim.store, draft.states)
        report.places |= storage.write(store, claim.id, claim.execution, draft.states)


def acknowledge(draft: Draft, outcome: Outcome) -> None:
    """Once Redis has the report."""
    task = draft.task
    if draft.report.places:
        task.runs_alone = False  # It makes progress, so it is not what killed its workers.
    for _ in draft.report.withheld:
        task.withheld.popleft()
    if draft.images:
        task.unsent = {}
    task.wants_previews = outcome is Outcome.PREVIEW
    task.dropped |= outcome is Outcome.OVER


def _make_pngs(task: Task, pipeline: Pipeline, encoder: Encoder) -> None:
    if not task.decoded:
        return
    images = dict(task.decoded.copy())
    records = task.request.records(images, pipeline.precision, pipeline.device.type)
    for index, file in zip(images, encoder.encode(list(images.values()), list(records)), strict=True):
        task.unsent[index] = file
        task.decoded.popleft()  # Only now, so that running out of memory above loses nothing.


def _previews(rows: dict[int, Row], pipeline: Pipeline, count: int) -> dict[int, bytes]:
    pictures = pipeline.codec.preview(estimates_of(list(rows.values())))
    cells = (png.shrunk_for_preview(png.image_of(pixels), count) for pixels in pictures)
    return {index: png.file_of(cell) for index, cell in zip(rows, cells, strict=True)}
