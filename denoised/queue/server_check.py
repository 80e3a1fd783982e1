"""Whether the Redis that the settings name, or the one that `serve` would start, can keep jobs."""

import re
import subprocess

from redis import Redis, RedisError

from denoised.errors import UserError
from denoised.queue import private_redis, scripts
from denoised.settings import Settings

OLDEST_MAJOR_VERSION = 7


def check_redis(settings: Settings) -> str:
    """Returns a description, or raises UserError with the remedy."""
    if not settings.redis_url:
        answer = subprocess.run([private_redis.find_program(), "--version"], capture_output=True, text=True).stdout
        version = re.search(r"v=(\S+)", answer)
        return f"{_checked(version[1] if version else '0')}, for `denoised serve` to start"
    try:
        with Redis.from_url(scripts.redis_url(settings), socket_timeout=scripts.TIMEOUT_SECONDS) as redis:
            info = redis.info()
    except RedisError as error:
        raise UserError(f"it does not answer ({error}); start it, or correct DENOISED_REDIS_URL") from error
    version_text = _checked(str(info["redis_version"]))
    if info.get("maxmemory_policy", "noeviction") != "noeviction":
        raise UserError("it may evict accepted jobs; set `maxmemory-policy noeviction`")
    if not info.get("aof_enabled", True):
        raise UserError("a crash would lose accepted jobs; set `appendonly yes` and `appendfsync always`")
    return f"{version_text}, answering"


def _checked(version: str) -> str:
    if int(version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
        raise UserError(f"version {version} is too old; install {OLDEST_MAJOR_VERSION} or later, or Valkey")
    return f"version {version}"
