"""Each operation on jobs is one Lua script, so it is atomic, and the API and workers share its logic."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import redis
from rq.utils import utcformat

from denoised.errors import UserError
from denoised.jobs.place import REDIS_STORE
from denoised.queue import layout
from denoised.settings import Settings

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3

_FOLDER = Path(__file__).with_name("lua")
_SHARED = ("keys", "base", "job", "quotas", "files", "workers", "view", "webhooks", "rq_failure", "lifecycle")
_READING = {"cards", "hosts", "is_slow", "list", "locate", "read", "replay", "statistics", "tokenizers"}


class Unreachable(Exception):
    """Redis did not answer, or cannot take writes just now. The operation may or may not have happened."""

    public_cause = "the job store cannot be reached"


class OutOfMemory(Unreachable):
    public_cause = "Redis has reached its `maxmemory`, until some jobs expire or are deleted"


@cache
def source(name: str, lease_seconds: float) -> str:
    constants = {
        "LEASE_MS": round(lease_seconds * 1000),
        "JOB_FORMAT": str(layout.FORMAT),
        "CHANGES": layout.CHANGES_CHANNEL,
        "WAKE": layout.WAKE_CHANNEL,
        "OBJECT_PREFIX": layout.OBJECT_PREFIX,
        "REDIS_STORE": REDIS_STORE,
        "SLOW_SUFFIX": layout.SLOW_SUFFIX,
        "DELIVERY": json.dumps(layout.DELIVERY),
    }
    lines = [_flags(name), *(f"local {constant} = {json.dumps(value)}" for constant, value in constants.items())]
    files = [*(_FOLDER / "shared" / f"{part}.lua" for part in _SHARED), _FOLDER / f"{name}.lua"]
    return "\n".join([*lines, *(file.read_text() for file in files)])


def _flags(name: str) -> str:
    """A Redis that is out of memory refuses new jobs. Those that it has go on, since ending them frees memory."""
    if name in _READING:
        return ""  # With no flags, a script runs even where writes are refused.
    return "#!lua" if name == "submit" else "#!lua flags=allow-oom"


def arguments(**values: Any) -> str:
    """None is left out, to be nil in Lua. `stamp` is the time in the form that RQ's own fields take."""
    return json.dumps({"stamp": utcformat(datetime.now(UTC)), **without_none(values)})


def without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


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
    except redis.OutOfMemoryError as error:
        raise OutOfMemory(OutOfMemory.public_cause) from error
    except (redis.RedisError, OSError) as error:
        if "user_script" in str(error):
            log.error("a script failed in Redis: %s", error)
        raise Unreachable(str(error) or "it did not answer in time") from error
