"""What workers publish about a model, so that the API can resolve requests without loading it."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel, Field

from denoised.jobs.request import Precision


class StepRange(BaseModel):
    min: int
    default: int
    max: int


class SideRange(BaseModel):
    """What `width` and `height` may each be: a multiple of `stride`, within these."""

    stride: int
    min: int
    max: int


class Fitted(BaseModel):
    """The cases for which a table was fitted."""

    steps: list[int]
    guidance: float


class FittedTable(BaseModel):
    id: str
    steps: int
    guidance: float


class Defaults(BaseModel):
    sampler: str
    steps: int
    general_sampler: str
    guidance: float | None  # None for a model that cannot be guided.
    strength: float = 0.5
    masked_strength: float = 1.0
    resample: int | None = None  # None if it depends on the steps.


class Card(BaseModel):
    format: Literal[1] = 1
    name: str
    fingerprint: str
    width: int
    height: int
    channels: int
    bit_depth: int
    value_range: tuple[float, float] | None
    sides: SideRange | None = Field(None, description="Null for a model that draws at its one size.")
    prompt_tokens: int | None = Field(None, description="With the marks at either end. Null if it takes no text.")
    checks_safety: bool = Field(False, description="Whether a safety checker may withhold its pictures.")
    classes: list[str]
    samplers: list[str]
    steps: dict[str, StepRange]
    unsafe_samplers: dict[str, StepRange] = Field(
        {}, description="They give noisy pictures with this model, so a request must give both `sampler` and `steps`."
    )
    fitted: Fitted | None
    tables: list[FittedTable] = Field([], description="The fitted sampler's, the latest first.")
    defaults: Defaults
    earlier_fingerprints: list[str] = Field([], description="Pinned, they give the pictures that they always did.")
    is_earlier: bool = Field(True, description="Whether its fingerprint is of the kind that covers names and tables.")
    calibrated_at: float | None = Field(None, description="In Unix time.")
    workers: int = Field(0, description="Those alive now.")
    precisions: list[Precision] = Field([], description="Those of the live workers, the commonest first.")

    @property
    def version(self) -> str:
        return version_of(self.name, self.fingerprint)

    @property
    def png_bytes(self) -> int:
        """The most that one stored image can take."""
        raw = self.height * (self.width * self.channels * self.bit_depth // 8 + 1)
        return raw + raw // 8 + 1024


def merged(cards: list[Card]) -> Card:
    """One card from those of a version's live workers, given in the order in which they started.

    They may differ in calibration and class names. The latest calibration leads, and then the latest start.
    """
    ranked = sorted(cards, key=lambda card: -1 if card.calibrated_at is None else card.calibrated_at)[::-1]
    tables = {table.id: table for card in ranked for table in card.tables}
    precisions = Counter(precision for card in cards for precision in card.precisions)
    commonest = [precision for precision, _ in precisions.most_common()]
    return ranked[0].model_copy(update={"tables": list(tables.values()), "precisions": commonest})


def earlier_versions(cards: list[Card]) -> set[str]:
    """Those that a current card's workers serve as well."""
    return {version_of(card.name, fingerprint) for card in cards for fingerprint in card.earlier_fingerprints}


def version_of(name: str, fingerprint: str) -> str:
    return f"{name}@{fingerprint}"
