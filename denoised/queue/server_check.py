"""Whether the Redis that the settings name, or the one that `serve` would start, can keep jobs."""

import re
import subprocess
from typing import Any

from redis import Redis, RedisError, ResponseError

from denoised.errors import UserError
from denoised.queue import private_redis, scripts
from denoised.settings import Settings

OLDEST_MAJOR_VERSION = 7

Facts = dict[str, Any]


def facts_of(redis: Redis) -> Facts:
    """Some hosted servers refuse INFO, or leave parts out. What a server does not say is taken to be right."""
    try:
        return redis.info()
    except ResponseError:
        return {}


def why_unfit(facts: Facts) -> str | None:
    version = str(facts.get("redis_version", OLDEST_MAJOR_VERSION))
    if int(version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
        return f"version {version} is too old; install {OLDEST_MAJOR_VERSION} or later, or Valkey"
    if facts.get("maxmemory_policy", "noeviction") != "noeviction":
        return "it may evict accepted jobs; set `maxmemory-policy noeviction`"
    return None


def why_not_durable(facts: Facts) -> str | None:
    if not facts.get("aof_enabled", True):
        return "a crash would lose accepted jobs; set `appendonly yes` and `appendfsync always`"
    return None


def check_redis(settings: Settings) -> str:
    """Returns a description, or raises UserError with the remedy."""
    facts = _ask_server(settings) if settings.redis_url else _ask_program()
    if reason := why_unfit(facts) or why_not_durable(facts):
        raise UserError(reason)
    state = "answering" if settings.redis_url else "for `denoised serve` to start"
    return f"version {facts.get('redis_version', 'unknown')}, {state}"


def _ask_server(settings: Settings) -> Facts:
    try:
        with Redis.from_url(scripts.redis_url(settings), socket_timeout=scripts.TIMEOUT_SECONDS) as redis:
            return facts_of(redis)
    except RedisError as error:
        raise UserError(f"it does not answer ({error}); start it, or correct DENOISED_REDIS_URL") from error


def _ask_program() -> Facts:
    answer = subprocess.run([private_redis.find_program(), "--version"], capture_output=True, text=True).stdout
    version = re.search(r"v=(\S+)", answer)
    return {"redis_version": version[1] if version else "0"}
