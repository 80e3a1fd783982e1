"""Describe a loaded model to the API."""

from denoised.jobs.card import Card, Defaults, Fitted, FittedTable, SideRange
from denoised.model.checkpoints import Checkpoint
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.first_version import FirstSamplerSet
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.samplers import needs_trained_model

MOST_ENLARGEMENT = 2  # Of a side. Far past its training size, a model repeats its subject.


def cards_of(name: str, pipeline: Pipeline) -> list[Card]:
    """One for each fingerprint that it draws under, the current one first."""
    current, *earlier = (card_of(name, samplers) for samplers in pipeline.samplers_by_fingerprint.values())
    current.earlier_fingerprints = [card.fingerprint for card in earlier]
    served = {"workers": 1, "precisions": [pipeline.precision]}
    return [card.model_copy(update=served) for card in (current, *earlier)]


def card_of(name: str, samplers: SamplerSet) -> Card:
    checkpoint, calibration = samplers.checkpoint, samplers.calibration
    steps, unsafe = dict(samplers.step_ranges), {}
    if not samplers.flow_is_safe:
        for sampler in filter(needs_trained_model, samplers.step_ranges):
            if sampler != checkpoint.metadata.sampler:  # The one that the model's owner has named stays.
                unsafe[sampler] = steps.pop(sampler)
    counts = samplers.fitted_steps
    fitted = Fitted(steps=counts, guidance=calibration.guidance) if calibration and counts else None
    channels, height, width = checkpoint.shape
    return Card(
        name=name,
        fingerprint=samplers.fingerprint,
        width=width,
        height=height,
        channels=channels,
        bit_depth=checkpoint.metadata.bit_depth,
        value_range=checkpoint.metadata.value_range,
        classes=list(checkpoint.classes),
        samplers=list(steps),
        steps=steps,
        unsafe_samplers=unsafe,
        sides=_sides(checkpoint),
        prompt_tokens=checkpoint.text_encoder.tokens if checkpoint.text_encoder else None,
        checks_safety=checkpoint.safety_checker is not None,
        fitted=fitted,
        is_earlier=isinstance(samplers, FirstSamplerSet),
        calibrated_at=calibration.made_at if calibration else None,
        tables=[
            FittedTable(id=table_id, steps=len(fit.timesteps), guidance=guidance)
            for table_id, (fit, guidance) in samplers.fitted_tables.items()
        ],
        defaults=Defaults(
            sampler=samplers.default_sampler,
            steps=steps[samplers.default_sampler].default,
            general_sampler=samplers.general_sampler,
            resample=1 if checkpoint.text_encoder else None,  # The prompt says what fits, and a step costs much.
            guidance=checkpoint.metadata.guidance
            if checkpoint.null_label is not None or checkpoint.text_encoder
            else None,
        ),
    )


def _sides(checkpoint: Checkpoint) -> SideRange | None:
    if checkpoint.autoencoder is None:
        return None
    stride = checkpoint.stride * 2 ** (len(checkpoint.unet.config.block_out_channels) - 1)
    return SideRange(stride=stride, min=stride, max=MOST_ENLARGEMENT * max(checkpoint.shape[1:]))
