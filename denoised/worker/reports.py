"""What Redis has yet to hear about a task: its PNGs, saved states, previews and progress."""

import time

import torch

from denoised.model.pipeline import Pipeline
from denoised.model.sampling.row import Row, save_states
from denoised.pictures import png
from denoised.queue.worker import Outcome, Report
from denoised.worker.task import Task

PREVIEW_SECONDS = 0.2


def make_report(task: Task, pipeline: Pipeline, save_seconds: float, hand_back: bool = False) -> Report:
    now, hand_back = time.monotonic(), hand_back or task.lacks_memory
    # The engine may move an image on meanwhile. One that is missed here is in the next report, or is drawn again.
    rows = {index: row for index, row in task.rows.copy().items() if row.step}
    error = task.error  # Before the images, so that those decoded before it are kept.
    _make_pngs(task, pipeline)
    done = task.request.n * task.request.evaluations_per_image - task.work_left
    report = Report(task.claim, done, task.unsent, error=error, hand_back=hand_back)
    if hand_back or now - task.saved_at >= save_seconds:
        states = zip(rows, save_states(list(rows.values()), pipeline.signature), strict=True)
        # Any saved state resets the job's count of lost workers, so an unchanged one is left out.
        report.states = {index: state for index, state in states if state != task.claim.state(index)}
    if rows and task.wants_previews and now - task.previewed_at >= PREVIEW_SECONDS:
        report.previews, task.previewed_at = _previews(rows, pipeline), now
    return report


def acknowledge(task: Task, report: Report, outcome: Outcome) -> None:
    """Once Redis has the report."""
    if report.states:
        task.saved_at = time.monotonic()
    if report.states or report.images:
        task.runs_alone = False  # It makes progress, so it is not what killed its workers.
    task.unsent = {}
    task.wants_previews = outcome is Outcome.PREVIEW
    task.dropped |= outcome is Outcome.OVER


def _make_pngs(task: Task, pipeline: Pipeline) -> None:
    if not task.decoded:
        return
    images = dict(task.decoded.copy())
    records = task.request.records(images, pipeline.precision, pipeline.device.type)
    for (index, pixels), record in zip(images.items(), records, strict=True):
        task.unsent[index] = png.encode(pixels, record)
        task.decoded.popleft()  # Only now, so that running out of memory above loses nothing.


def _previews(rows: dict[int, Row], pipeline: Pipeline) -> dict[int, bytes]:
    pictures = pipeline.codec.preview(torch.stack([row.estimate for row in rows.values()]))
    return {index: png.encode(pixels) for index, pixels in zip(rows, pictures, strict=True)}
