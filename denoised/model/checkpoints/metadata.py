"""Our own file in a model's folder."""

import operator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Metadata(BaseModel):
    """`denoised.json`: what a model folder says that diffusers' files cannot."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    classes: tuple[str, ...] | None = None
    guidance: float = 1.0  # The default scale. Guiding needs one class embedding more than `classes`.
    sampler: str | None = None  # The default, even over a fitted one.
    steps: int | None = Field(None, ge=1, exclude_if=lambda steps: steps is None)  # The default.
    safety_checker: bool = Field(True, exclude_if=bool)  # Whether to run the one that a pipeline has.
    distilled: bool = Field(False, exclude_if=operator.not_)  # The weights were tuned for the calibration's table.
    bit_depth: Literal[8, 16] = 8
    value_range: tuple[float, float] | None = None  # The training values that became black and white.
