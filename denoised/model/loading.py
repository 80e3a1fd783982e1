"""From a model's name or folder to the pipeline that serves it."""

from dataclasses import replace

import torch

from denoised.errors import UserError
from denoised.model import checkpoints
from denoised.model.calibration.flow_check import flow_is_safe
from denoised.model.pipeline import Pipeline
from denoised.model.runtime import devices
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling import fitted
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.samplers import SAFE_SAMPLER, SAMPLERS, check_name
from denoised.settings import Settings


def load_pipeline(source: str, settings: Settings) -> Pipeline:
    """On the first device that the settings allow."""
    return pipeline_for(load_runner(source, settings))


def load_runner(source: str, settings: Settings, for_tuning: bool = False) -> ModelRunner:
    device = devices.visible(settings.device)[0]
    return runner_for(checkpoints.load(source), device, settings, for_tuning)


def runner_for(
    checkpoint: checkpoints.Checkpoint, device: torch.device, settings: Settings, for_tuning: bool = False
) -> ModelRunner:
    check_name(checkpoint.metadata.sampler, "denoised.json", allow_fitted=False)
    if steps := checkpoint.metadata.steps:
        allowed = SAMPLERS[checkpoint.metadata.sampler or SAFE_SAMPLER].step_range(checkpoint.schedule)
        if not allowed.min <= steps <= allowed.max:
            raise UserError(f"the model's default steps={steps} must be from {allowed.min} to {allowed.max}")
    has_tuned_table = any(calibration.is_tuned for calibration in fitted.history(checkpoint))
    if has_tuned_table or (for_tuning and not checkpoint.autoencoder):
        checkpoint.unet.modulate_norms()
    return ModelRunner(checkpoint, device, settings.precision, settings.compile)


def pipeline_for(runner: ModelRunner) -> Pipeline:
    checkpoint = runner.checkpoint
    pipeline = Pipeline(
        checkpoint, runner, SamplerSet(checkpoint), runner.batch, runner.precision, runner.signature, runner.kernels
    )
    # A first tuning may have ended while the runner was compiling. It is served from the next start.
    calibrations = [each for each in fitted.history(checkpoint) if checkpoint.unet.norm_columns or not each.is_tuned]
    return replace(pipeline, samplers=SamplerSet(checkpoint, calibrations, flow_is_safe(pipeline)))
