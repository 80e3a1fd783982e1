"""What workers publish about a model, so that the API can resolve requests without loading it."""

from typing import Literal

from pydantic import BaseModel, Field

from denoised.jobs.request import Precision, Sampler


class StepRange(BaseModel):
    min: int
    default: int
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
    sampler: Sampler
    steps: int
    general_sampler: Sampler
    guidance: float | None  # None for a model that cannot be guided.


class Card(BaseModel):
    format: Literal[1] = 1
    name: str
    fingerprint: str
    width: int
    height: int
    channels: int
    bit_depth: int
    value_range: tuple[float, float] | None
    classes: list[str]
    samplers: list[Sampler]
    steps: dict[Sampler, StepRange]
    unsafe_samplers: dict[Sampler, StepRange] = Field(
        {}, description="They draw noise from this model, so a request must give both `sampler` and `steps`."
    )
    fitted: Fitted | None
    tables: list[FittedTable] = Field([], description="The fitted sampler's, the latest first.")
    defaults: Defaults
    earlier_fingerprints: list[str] = Field([], description="Pinned, they give the pictures that they always did.")
    is_earlier: bool = Field(False, description="This card serves only requests that pin its fingerprint.")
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


def version_of(name: str, fingerprint: str) -> str:
    return f"{name}@{fingerprint}"
