"""What a caller may ask for, and the same with every default resolved."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_IMAGES = 256
MAX_STEPS = 10_000
SEEDS = 2**32
LEAST_WEIGHT = 0.25  # However small a picture, each evaluation reads all the weights.
FITTED = "fitted"  # The sampler whose tables come from calibration.

Precision = Literal["fp32", "bf16", "fp16", "int8"]
Repaint = Literal["white", "black", "transparent", "opaque"]


def seed_of(first: int, index: int) -> int:
    return (first + index) % SEEDS


def class_of[Class](seed: int, classes: Sequence[Class]) -> Class:
    """For a request with no label: consecutive seeds take the classes in turn."""
    return classes[seed % len(classes)]


def evaluations_per_step(guidance: float) -> int:
    """Guidance evaluates the network with the condition and without it."""
    return 1 if guidance == 1 else 2


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must not be true or false")
    return value


NotBoolean = BeforeValidator(_not_boolean)
Name = Annotated[str, Field(max_length=255)]
Count = Annotated[int, Field(ge=1, le=MAX_IMAGES), NotBoolean]
Seed = Annotated[int, Field(ge=0, le=SEEDS - 1), NotBoolean]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), NotBoolean]
Share = Annotated[float, Field(ge=0, le=1), NotBoolean]
Guidance = Annotated[float, Field(ge=0, le=30), NotBoolean]
Side = Annotated[int, Field(ge=1, le=16_384), NotBoolean]
Text = Annotated[str, Field(max_length=10_000)]
Visits = Annotated[int, Field(ge=1, le=20), NotBoolean]


class GenerateRequest(BaseModel):
    """Every field is optional. `GET /v1/models` shows what each model allows, and its defaults."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"n": 4, "seed": 7}, {"sampler": "ddim", "steps": 20, "eta": 0.5}]},
    )

    model: Name | None = Field(None, description="A served model's name.")
    fingerprint: Name | None = Field(None, description="Pins the model's version.")
    table: Name | None = Field(None, description="Pins a table of the fitted sampler, if it fits the other fields.")
    precision: Precision | None = Field(None, description="Only a worker of this precision draws it.")
    n: Count | None = Field(None, description="How many images; 1 by default.")
    seed: Seed | None = Field(None, description="Image i uses (seed + i) mod 2³²; random by default.")
    sampler: Name | None = Field(None, description="One of the model's `samplers`.")
    steps: Steps | None = None
    eta: Share | None = Field(None, description="The noise of the ddim sampler.")
    label: Annotated[int | Name, NotBoolean] | None = Field(
        None, description="A class's name or index. Without it, an image takes class (its seed mod classes)."
    )
    label_pin: Annotated[str, Field(pattern=r"^[0-9]{1,9}:")] | None = Field(
        None, description="`index:name`, from an earlier job: that `label` means that class, even after renaming."
    )
    guidance: Guidance | None = Field(None, description="The classifier-free guidance scale; 1 is none.")
    prompt: Text | None = Field(None, description="What to draw, for a text model.")
    negative_prompt: Text | None = Field(None, description="What guidance steers away from.")
    width: Side | None = Field(None, description="For a latent model: one of its `sides`. Its own by default.")
    height: Side | None = None


class EditRequest(GenerateRequest):
    strength: Share | None = Field(None, description="How much noise to add. The model's `defaults` has it.")
    repaint: Repaint | None = Field(None, description="Which part of the mask to repaint.")
    resample: Visits | None = Field(None, description="Evaluations at each noise level when inpainting.")


_IF_IT_APPLIES: Any = Field(None, exclude_if=lambda value: value is None)


class ResolvedRequest(BaseModel):
    """A request with every default resolved. Posting it again gives the same pictures."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    fingerprint: str
    n: Count
    seed: Seed
    sampler: str
    steps: Steps
    table: str | None = _IF_IT_APPLIES
    precision: Precision | None = _IF_IT_APPLIES
    eta: Share | None = _IF_IT_APPLIES
    label: str | None = _IF_IT_APPLIES
    label_pin: str | None = _IF_IT_APPLIES
    guidance: Guidance | None = _IF_IT_APPLIES
    prompt: Text | None = _IF_IT_APPLIES
    negative_prompt: Text | None = _IF_IT_APPLIES
    width: Side | None = _IF_IT_APPLIES
    height: Side | None = _IF_IT_APPLIES
    strength: Share | None = _IF_IT_APPLIES
    repaint: Repaint | None = _IF_IT_APPLIES
    resample: Visits | None = _IF_IT_APPLIES

    def label_index(self, classes: Sequence[str]) -> int | None:
        if self.label_pin:
            return int(self.label_pin.partition(":")[0])
        return None if self.label is None else classes.index(self.label)

    @property
    def noise_levels(self) -> int:
        """How many are visited: an edit starts part of the way up."""
        if self.strength is None:
            return self.steps
        return max(1, round(self.steps * self.strength)) if self.strength else 0

    @property
    def guidance_scale(self) -> float:
        return 1.0 if self.guidance is None else self.guidance

    @property
    def evaluations_per_image(self) -> int:
        return self.noise_levels * (self.resample or 1) * evaluations_per_step(self.guidance_scale)

    def size(self, own_width: int, own_height: int) -> tuple[int, int]:
        return self.width or own_width, self.height or own_height

    def weight(self, own_width: int, own_height: int) -> float:
        """What one of its evaluations costs, in those of its model's own size."""
        return max(math.prod(self.size(own_width, own_height)) / (own_width * own_height), LEAST_WEIGHT)

    @property
    def text_bytes(self) -> int:
        """What its prompts add to each PNG's record."""
        return sum(len(json.dumps(text)) for text in (self.prompt, self.negative_prompt) if text)

    def seed_of(self, index: int) -> int:
        return seed_of(self.seed, index)

    def records(self, indices: Iterable[int], precision: str, device: str) -> Iterator[dict[str, Any]]:
        """What each of these images' PNGs says of how it was made."""
        request = self.model_dump(exclude={"precision"}) | {"n": 1}
        for index in indices:
            yield {"request": request | {"seed": self.seed_of(index)}, "precision": precision, "device": device}
