"""Each operation on jobs is one Lua script, so it is atomic, and the API and workers share its logic."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import redis
from rq.utils import utcformat

from denoised.errors import UserError
from denoised.settings import Settings

log = logging.getLogger(__name__)

JOB_FORMAT = 1
TIMEOUT_SECONDS = 3
CHANGES_CHANNEL = "denoised:changes"
WAKE_CHANNEL = "denoised:wake"
ABANDONED_MODEL_SECONDS = 24 * 3600


class Unreachable(Exception):
    """Redis did not answer, or cannot take writes just now. The operation may or may not have happened."""


@cache
def source(name: str, lease_seconds: float) -> str:
    lease_ms = round(lease_seconds * 1000)
    constants = f"local LEASE_MS, CHANGES, WAKE = {lease_ms}, '{CHANGES_CHANNEL}', '{WAKE_CHANNEL}'\n"
    parts = ("keys", "lifecycle", "view", name)
    return constants + "".join(Path(__file__).with_name("lua").joinpath(f"{p}.lua").read_text() for p in parts)


def arguments(**values: Any) -> str:
    """None is left out, to be nil in Lua. `stamp` is the time in the form that RQ's own fields take."""
    given = {name: value for name, value in values.items() if value is not None}
    return json.dumps({"stamp": utcformat(datetime.now(UTC)), **given})


def sweep_arguments(settings: Settings) -> dict[str, float]:
    return {
        "replaced_model_seconds": settings.replaced_model_seconds,
        "abandoned_model_seconds": ABANDONED_MODEL_SECONDS,
    }


def log_swept(job_ids: list[bytes]) -> None:
    for job_id in job_ids:
        log.warning("job %s lost its worker", job_id.decode())


def redis_url(settings: Settings) -> str:
    url = settings.redis_url or "redis://127.0.0.1:6379"
    try:
        redis.connection.parse_url(url)
    except ValueError as error:
        raise UserError("DENOISED_REDIS_URL must be a redis://, rediss:// or unix:// URL") from error
    return url


@contextmanager
def reaching_redis() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        if "user_script" in str(error) and not re.search("OOM|MISCONF|read.?only", str(error), re.IGNORECASE):
            raise  # A fault in a script, which no waiting will mend.
        raise Unreachable(str(error) or "it did not answer in time") from error
