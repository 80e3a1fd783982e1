"""Describe a loaded model to the API."""

from denoised.jobs.card import Card, Defaults, Fitted, FittedTable, StepRange
from denoised.model.first_version import FirstRepertoire
from denoised.model.repertoire import Repertoire, general_samplers
from denoised.model.samplers import FLOW_SAMPLERS


def card_of(name: str, repertoire: Repertoire) -> Card:
    checkpoint, calibration = repertoire.checkpoint, repertoire.calibration
    steps = {
        sampler: StepRange(min=fewest, default=default, max=most)
        for sampler, (fewest, default, most) in general_samplers(checkpoint.schedule).items()
    }
    fitted = None
    if calibration and (counts := repertoire.fitted_steps):
        steps["fitted"] = StepRange(min=min(counts), default=calibration.default_steps or max(counts), max=max(counts))
        fitted = Fitted(steps=counts, guidance=calibration.guidance)
    unsafe = {}
    if not repertoire.flow_is_safe:  # But a sampler that the model's owner has named stays.
        unsafe = {s: steps.pop(s) for s in FLOW_SAMPLERS if s in steps and s != checkpoint.notes.sampler}
    channels, height, width = checkpoint.shape
    return Card(
        name=name,
        fingerprint=repertoire.fingerprint,
        width=width,
        height=height,
        channels=channels,
        bit_depth=checkpoint.notes.bit_depth,
        value_range=checkpoint.notes.value_range,
        classes=list(checkpoint.classes),
        samplers=list(steps),
        steps=steps,
        unsafe_samplers=unsafe,
        fitted=fitted,
        is_earlier=isinstance(repertoire, FirstRepertoire),
        calibrated_at=calibration.made_at if calibration else None,
        tables=[
            FittedTable(id=table_id, steps=len(fit.timesteps), guidance=guidance)
            for table_id, (fit, guidance) in repertoire.fitted_tables.items()
        ],
        defaults=Defaults(
            sampler=repertoire.default_sampler,
            steps=steps[repertoire.default_sampler].default,
            general_sampler=repertoire.general_sampler,
            guidance=None if checkpoint.null_label is None else checkpoint.notes.guidance,
        ),
    )
