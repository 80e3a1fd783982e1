"""Every choice of a training run: given by the user, or made from the data and the device."""

import math
import secrets
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from denoised.data.dataset import Dataset
from denoised.errors import UserError
from denoised.model.checkpoints import Checkpoint, Metadata
from denoised.model.diffusion.schedule import Process, Schedule
from denoised.model.networks.unet_config import Architecture
from denoised.model.runtime.devices import native_precision
from denoised.model.sampling.samplers import SAFE_SAMPLER
from denoised.model.sampling.timesteps import HIGHEST_SIGMA

GUIDANCE = 3.0
LADDER_LEVELS = 200
# A linear chain spends a third of its steps where the picture is already lost. The SDE keeps its paper's definition.
_USUAL_SCHEDULES = {"ddpm": "cosine", "vp-sde": "linear"}
_BETAS = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
_PREDICTIONS = {"epsilon": "epsilon", "v": "v_prediction"}


class Flags(BaseModel):
    """The command's flags; None leaves the choice open."""

    model_config = ConfigDict(extra="forbid")

    process: Process | None = None
    schedule: Literal["linear", "cosine"] | None = None
    prediction: Literal["epsilon", "v"] | None = None
    size: int | None = Field(None, ge=8, le=1024, multiple_of=4)
    channels: Literal[1, 3, 4] | None = None
    width: int | None = Field(None, ge=8, multiple_of=8)
    batch: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    precision: Literal["fp32", "bf16"] | None = None
    seed: int | None = Field(None, ge=0, lt=2**32)
    flip: bool | None = None
    classes: bool | None = None
    init: str | None = None


class ResolvedFlags(Flags):
    """With every choice made. What is still None does not apply to this run."""

    batch: PositiveInt
    learning_rate: PositiveFloat
    seed: int


class Plan(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1, 2] = 2  # They differ in which ICC profiles the data is read with.
    flags: ResolvedFlags = Field(alias="wishes")  # The aliases are the keys in plan.json.
    data_digest: str
    architecture: Architecture
    schedule: Schedule
    metadata: Metadata = Field(alias="notes")
    compiled: bool

    def check_against(self, flags: Flags) -> None:
        for name, wanted in flags.model_dump(exclude_none=True).items():
            planned = getattr(self.flags, name)
            if wanted != planned and not (name == "init" and planned and Path(wanted) == Path(planned)):
                raise UserError(
                    f"this run began with {_as_flag(name, planned)}, not {_as_flag(name, wanted)};"
                    " leave the flag out to resume it, or choose another --out"
                )

    def uses_bf16(self, device: torch.device) -> bool:
        """Never where it would be emulated, which is far slower than fp32."""
        return self.flags.precision == "bf16" and native_precision(device) == "bf16"


def _as_flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"no --{flag}" if value is None else f"--{flag} {value}"


def make_plan(
    flags: Flags, dataset: Dataset, device: torch.device, base: Checkpoint | None, can_compile: bool = False
) -> Plan:
    _, height, width, channels = dataset.pixels.shape
    on_gpu = device.type == "cuda"
    choices: dict[str, Any] = {
        "size": width if width == height else None,
        "channels": channels,
        "batch": max(4, min(128 if on_gpu else 64, 2 ** (19 if on_gpu else 16) // (width * height))),
        "precision": "bf16" if native_precision(device) == "bf16" else "fp32",
        "seed": secrets.randbelow(2**32),
        "flip": False,
        "classes": bool(dataset.classes),
    }
    if base is None:
        process, unet_width = flags.process or "ddpm", flags.width or (128 if on_gpu else 32)
        choices |= {
            "process": process,
            "prediction": "v",
            "width": unet_width,
            "learning_rate": 0.064 / max(unet_width, 32),
        }
        choices["schedule"] = _USUAL_SCHEDULES.get(process)
    else:
        if fixed := flags.model_dump(include={"process", "schedule", "prediction", "width"}, exclude_none=True):
            raise UserError(f"--{next(iter(fixed))} cannot be given with --init, which keeps the model's own")
        choices["learning_rate"] = 1e-4
    settled = ResolvedFlags(**choices | flags.model_dump(exclude_none=True))

    shape = {"sample_size": width if width == height else (height, width)}
    shape["num_class_embeds"] = len(dataset.classes) + 1 if dataset.classes else None
    layout = base.unet.config.model_dump() if base else _layout(settled, min(width, height), math.gcd(width, height))
    return Plan(
        flags=settled,
        compiled=can_compile and min(layout["block_out_channels"]) >= 32,  # Smaller ones would not repay the minute.
        data_digest=dataset.digest,
        architecture=Architecture.model_validate(layout | shape),
        schedule=base.schedule if base else _schedule(settled, height * width * channels),
        metadata=Metadata(
            classes=dataset.classes or None,
            guidance=GUIDANCE if dataset.classes else 1,
            sampler=SAFE_SAMPLER,
            bit_depth=16 if dataset.value_range and channels == 1 else 8,
            value_range=dataset.value_range,
        ),
    )


def _layout(flags: Flags, side: int, common_divisor: int) -> dict[str, Any]:
    """Halve the picture until it is about 8 pixels across; attention is in the middle alone."""
    levels = 1
    while side // 2**levels >= (7 if levels > 1 else 4) and common_divisor % 2**levels == 0:
        levels += 1
    assert flags.width
    return {
        "in_channels": flags.channels,
        "out_channels": flags.channels,
        "block_out_channels": [flags.width * factor for factor in (1, 2, 2, 4, 4, 4, 4, 4)[:levels]],
        "down_block_types": ["DownBlock2D"] * levels,
        "up_block_types": ["UpBlock2D"] * levels,
        "layers_per_block": 1 if flags.width < 64 else 2,
        "attention_head_dim": None,
        "resnet_time_scale_shift": "scale_shift",
        "attn_norm_num_groups": 1,
        "norm_num_groups": math.gcd(flags.width // 4, 32),
    }


def _schedule(flags: Flags, dimensions: int) -> Schedule:
    settings: dict[str, Any] = {
        "process": flags.process,
        "prediction_type": _PREDICTIONS[flags.prediction or "v"],
    }
    if flags.process in _USUAL_SCHEDULES:
        assert flags.schedule
        return Schedule(**settings, beta_schedule=_BETAS[flags.schedule])
    if flags.schedule:
        raise UserError(f"--schedule does not apply to {flags.process}, whose noise levels are geometric")
    # The top level spans the distance between any two pictures (Song & Ermon 2020, technique 1).
    settings["sigma_max"] = min(round(2 * math.sqrt(dimensions)), HIGHEST_SIGMA)
    return Schedule(**settings, num_train_timesteps=LADDER_LEVELS if flags.process == "ncsn" else 1000)
