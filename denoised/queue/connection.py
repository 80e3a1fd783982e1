"""A blocking connection to Redis, for threads. The first contact checks the server and upgrades its data."""

import logging
import secrets
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from redis import Redis

from denoised.errors import UserError
from denoised.queue import layout, scripts, server_check
from denoised.queue.scripts import Unreachable
from denoised.queue.upgrade import upgrade
from denoised.settings import Settings

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10  # Objects can be large.


class Unfit(Unreachable):
    """Redis answers, but is not safe to keep jobs in."""

    public_cause = "the job store is not set up to keep jobs safely, as the server's log explains"


class NotUpgraded(Unreachable):
    public_cause = "workers of an earlier version are still running, and must be stopped"


class Connection:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.redis = Redis.from_url(
            scripts.redis_url(settings), socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=1
        )
        self.script = cache(lambda name: self.redis.register_script(scripts.source(name, settings.lease_seconds)))
        self.deployment_id = ""  # Known once it is prepared. It tells our objects from others' in a shared store.
        self.why_unprepared = Unreachable("it has not answered yet")
        self._preparing = threading.Lock()

    def check_at_start(self) -> None:
        """A Redis that is away is checked when it comes."""
        with suppress(Unreachable):
            try:
                self.prepare()
            except Unfit as error:
                raise UserError(f"Redis cannot be used: {error}") from error

    def prepare(self) -> None:
        with self._preparing:
            try:
                self.deployment_id = self.deployment_id or self._first_contact()
            except Unreachable as error:
                self.why_unprepared = error
                raise

    def run(self, script: str, *files: bytes, **values: Any) -> Any:
        self.prepare()
        return self.run_unprepared(script, *files, **values)

    def run_unprepared(self, script: str, *files: bytes, **values: Any) -> Any:
        with scripts.reaching_redis():
            return self.script(script)(args=[scripts.arguments(**values), *files])

    def _first_contact(self) -> str:
        with scripts.reaching_redis():
            facts = server_check.facts_of(self.redis)
            if reason := server_check.why_unfit(facts):
                raise Unfit(reason)
            if reason := server_check.why_not_durable(facts):
                log.warning("Redis does not persist: %s", reason)
            [stored_format] = self.redis.mget(layout.FORMAT_KEY)  # Unlike GET, it takes a wrong type for none.
            if stored_format and stored_format.isdigit() and int(stored_format) > layout.FORMAT:
                raise Unfit("a later version of denoised has written to it; upgrade this one")
            deployment_id = self.run_unprepared("identify", id=secrets.token_hex(4)).decode()
            if stored_format != b"%d" % layout.FORMAT:
                if hosts := {host.decode(errors="replace") for host in self.run_unprepared("earlier_workers")}:
                    raise NotUpgraded(
                        f"its data cannot be upgraded until the workers on {', '.join(hosts)} have stopped"
                    )
                upgrade(self.redis, self.script("upgrade"), deployment_id)
            return deployment_id
