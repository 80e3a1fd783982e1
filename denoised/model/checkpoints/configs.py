"""diffusers' JSON files, read into our models of them."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from denoised.errors import UserError, describe

Config = dict[str, Any]


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing") from error
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path.name} is not a JSON object ({error})") from error


def parse[Parsed: BaseModel](kind: type[Parsed], config: Config, path: Path, ignored: Collection[str] = ()) -> Parsed:
    """Names that start with an underscore are diffusers' own notes."""
    try:
        return kind.model_validate({k: v for k, v in config.items() if k not in ignored and not k.startswith("_")})
    except ValidationError as error:
        raise UserError(f"{path.name}: {describe(error)}") from error
