"""Every setting and its default. Each is read from `DENOISED_<NAME>`; some also have a flag.

`DENOISED_CACHE_DIR` alone is read in `files`, so that the model code needs no settings.
"""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import parse_qsl

from pydantic import BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from denoised.errors import UserError, describe

DEFAULT_MODEL = "google/ddpm-cifar10-32@267b167dc01f0e4e61923ea244e8b988f84deb80"
_READ_ELSEWHERE = ("cache_dir", "url", "api_key", "model_dir", "config_dir", "publish")


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _without_separators(value: Any) -> Any:
    is_grouped = isinstance(value, str) and re.fullmatch(r"\d{1,3}([,_]\d{3})+", value.strip())
    return re.sub("[,_]", "", value) if is_grouped else value


def _size(value: Any) -> Any:
    """pydantic stops reading at the first odd character, and would take 1,5GB for one byte."""
    value = _without_separators(value)
    if isinstance(value, str) and not re.fullmatch(r"\s*\d+(\.\d+)?\s*([kmgt]i?)?b?\s*", value, re.IGNORECASE):
        raise ValueError("give bytes, or a size such as 1.5GB or 512MiB")
    return re.sub(r"(?i)(?<=[kmgti])\s*$", "b", value) if isinstance(value, str) else value


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Count = Annotated[PositiveInt, BeforeValidator(_without_separators)]
Bytes = Annotated[ByteSize, BeforeValidator(_size), Field(gt=0)]


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "denoised"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DENOISED_", env_ignore_empty=True)

    redis_url: str | None = Field(None, repr=False)
    results_url: str | None = Field(None, repr=False)
    data_dir: Path = Field(default_factory=_default_data_dir)
    result_ttl_seconds: PositiveFloat = 24 * 3600
    replaced_model_seconds: PositiveFloat = 600
    lease_seconds: float = Field(5, ge=0.5)

    # The API.
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    root_path: str = ""
    api_keys: CommaList = Field([], repr=False)
    accounts_file: Path | None = None
    cors_origins: CommaList = []
    default_model: str | None = None
    max_queued_per_key: Count = 5_000_000  # Network evaluations.
    max_queued: Count = 20_000_000
    max_stored_bytes: Bytes | None = None  # The store decides.
    max_redis_bytes: Bytes = ByteSize(2**30)
    max_wait_seconds: PositiveFloat = 300

    # Webhooks.
    webhook_hosts: CommaList = []
    webhook_secret: str | None = Field(None, repr=False)
    webhook_workers: int = Field(4, ge=1, le=256)

    # Workers.
    models: CommaList = [DEFAULT_MODEL]
    device: Annotated[str, BeforeValidator(_lower), Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "int8"], BeforeValidator(_lower)] = "auto"
    compile: bool = True
    watchdog_seconds: PositiveFloat = 120
    save_seconds: PositiveFloat = 4

    @property
    def heartbeat_seconds(self) -> float:
        """Several fit in a lease, so that one that is late loses no job."""
        return self.lease_seconds / 5

    @property
    def needs_keys(self) -> bool:
        return bool(self.api_keys or self.accounts_file)

    @field_validator("webhook_hosts")
    @classmethod
    def _hosts_alone(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?", host)
            if not match or int(match[1] or 0) > 65535:
                raise ValueError("give host or host:port (up to 65535), between commas, with no scheme, path or *")
        return hosts

    @field_validator("root_path")
    @classmethod
    def _one_leading_slash(cls, path: str) -> str:
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.rstrip("/").lower() for origin in origins]
        if not all(re.fullmatch(r"[a-z][\w+.-]*://[^/*]+", origin) for origin in origins):
            raise ValueError("list each origin as scheme://host[:port]")
        return origins


def read_settings(**flags: Any) -> Settings:
    """Flags that were given win over the environment."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None and value != []})
    except ValidationError as error:
        raise UserError(f"bad setting: {describe(error, _variable)}") from error


def misspelt_variables() -> dict[str, str]:
    """Those in the environment that nothing reads, with the one that each resembles."""
    known = [_variable(name) for name in (*Settings.model_fields, *_READ_ELSEWHERE)]
    unknown = [name for name in os.environ if name.startswith("DENOISED_") and name.upper() not in known]
    return {name: alike[0] for name in unknown if (alike := difflib.get_close_matches(name, known, 1, cutoff=0.9))}


def _variable(field: str) -> str:
    return f"DENOISED_{field.upper()}"


class ModelSpec(NamedTuple):
    name: str
    source: str


def parse_model(spec: str) -> ModelSpec:
    """`name=M`, or `M` named by its last path component."""
    bare, _ = split_options(spec)
    name, equals, _ = bare.partition("=")
    if equals and name and "/" not in name and not Path(bare).exists():
        return ModelSpec(name, spec.removeprefix(f"{name}="))
    folder = Path(bare).expanduser()
    name = Path(os.path.abspath(folder)).name if folder.exists() else Path(bare.partition("@")[0]).name  # noqa: PTH100
    return ModelSpec(name, spec)


def split_options(source: str) -> tuple[str, dict[str, str]]:
    """`M?steps=4&guidance=1` as M and those options."""
    bare, mark, query = source.rpartition("?")
    if not mark or "=" not in query or Path(source).expanduser().exists():
        return source, {}
    return bare, dict(parse_qsl(query, keep_blank_values=True))


def parse_models(specs: list[str]) -> list[ModelSpec]:
    models = [parse_model(spec) for spec in specs]
    names = [model.name for model in models]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UserError(f"two models are both called {repeated.pop()}; name them as in --model name=M")
    return models
