"""Every setting and its default. Each is read from `DENOISED_<NAME>`; some also have a flag.

`DENOISED_CACHE_DIR` alone is read in `files`, so that the model code needs no settings.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from denoised.errors import UserError, describe

DEFAULT_MODEL = "google/ddpm-cifar10-32@267b167dc01f0e4e61923ea244e8b988f84deb80"


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Bytes = Annotated[ByteSize, Field(gt=0)]  # Also as people write them: 20GB, 512 MiB.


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
    max_queued_per_key: PositiveInt = 5_000_000  # Network evaluations.
    max_queued: PositiveInt = 20_000_000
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
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_lower)] = "auto"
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
            if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", host):
                raise ValueError("list each as host or host:port, with no scheme, path or wildcard")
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
        raise UserError(f"bad setting: {describe(error)}") from error


class ModelSpec(NamedTuple):
    name: str
    source: str


def parse_model(spec: str) -> ModelSpec:
    """`name=M`, or `M` named by its last path component."""
    name, equals, source = spec.partition("=")
    if equals and name and "/" not in name and not Path(spec).exists():
        return ModelSpec(name, source)
    folder = Path(spec).expanduser()
    name = Path(os.path.abspath(folder)).name if folder.exists() else Path(spec.partition("@")[0]).name  # noqa: PTH100
    return ModelSpec(name, spec)


def parse_models(specs: list[str]) -> list[ModelSpec]:
    models = [parse_model(spec) for spec in specs]
    names = [model.name for model in models]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UserError(f"two models are both called {repeated.pop()}; name them as in --model name=M")
    return models
