"""The fields of a request that concern its job and not its pictures."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json, to_json

from denoised.jobs.request import EditRequest, GenerateRequest, NotBoolean

MAX_METADATA_BYTES = 4096
MAX_METADATA_DEPTH = 32
MAX_URL_LENGTH = 2048


class JobOptions(BaseModel):
    metadata: dict[str, Any] | None = Field(None, description="Any JSON object up to 4 KiB. It comes back in the job.")
    keep_seconds: Annotated[int, Field(ge=1), NotBoolean] | None = Field(
        None, description="How long the ended job is kept, up to the configured time."
    )
    webhook: str | None = Field(
        None, max_length=MAX_URL_LENGTH, description="A URL, on a listed host, that gets the job when it ends."
    )

    @field_validator("metadata", mode="before")
    @classmethod
    def _small_json_object(cls, metadata: Any) -> Any:
        if metadata is None:
            return None
        try:
            parsed = from_json(metadata) if isinstance(metadata, str) else metadata  # A form's fields are text.
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            raise ValueError('must be a JSON object, such as {"order": 17}')
        if _is_deeper(parsed, MAX_METADATA_DEPTH):
            raise ValueError(f"must not be nested more than {MAX_METADATA_DEPTH} deep")
        try:
            text = to_json(parsed)
            from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise ValueError("must hold only finite numbers and valid Unicode") from error
        if len(text) > MAX_METADATA_BYTES:
            raise ValueError(f"is {len(text):,} bytes of JSON, and the most is {MAX_METADATA_BYTES:,}")
        return parsed

    @property
    def metadata_json(self) -> str | None:
        return None if self.metadata is None else to_json(self.metadata).decode()


class GenerateSubmission(JobOptions, GenerateRequest):
    """Every field is optional. `GET /v1/models` shows what each model allows, and its defaults."""

    model_config = ConfigDict(title="GenerateRequest")  # Its published name, which generated clients use.


class EditSubmission(JobOptions, EditRequest):
    pass


Submission = GenerateSubmission | EditSubmission


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
