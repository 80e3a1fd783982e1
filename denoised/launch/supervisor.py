"""Run child processes, restart those that die, and leave none behind."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from denoised.errors import EXIT_UNUSABLE

log = logging.getLogger(__name__)

STOP_SECONDS = 30
STEADY_SECONDS = 10  # A child that dies sooner than this is restarted more and more slowly.


@dataclass
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    inherits: tuple[int, ...] = ()
    before_start: Callable[[], None] | None = None
    while_running: Callable[[], None] | None = None  # Called a few times a second.
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    delay: float = 0.0
    due_at: float = 0.0

    def start(self) -> None:
        if self.before_start:
            self.before_start()
        self.started_at = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            pass_fds=self.inherits,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops its children in order.
            preexec_fn=_stop_with_parent,
        )


def own_command(*arguments: str) -> list[str]:
    """-P keeps the current folder, which may hold anything, out of the child's imports."""
    return [sys.executable, "-P", "-m", "denoised", *arguments]


class Supervisor:
    """A context: on leaving it, children are stopped in the reverse of their order."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._interruptions = 0

    def __enter__(self) -> Supervisor:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # Heed nohup.
                signal.signal(number, self._interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._children):
            if child.process:
                self._stop(child.process)

    def start(self, children: Sequence[Child]) -> None:
        for child in children:
            self._children.append(child)
            child.start()

    def tend(self, until: Callable[[], bool] | None = None) -> int | None:
        """Keep the children running. Returns None once `until` holds, or else the status to exit with."""
        while not self._interruptions:
            for child in self._children:
                if child.process and (status := child.process.poll()) is not None:
                    if status == EXIT_UNUSABLE and not child.due_at:  # Once it has run, the others go on regardless.
                        return status
                    _end_group(child.process)
                    self._schedule_restart(child, status)
                if child.process is None and time.monotonic() >= child.due_at:
                    child.start()
                if child.while_running:
                    child.while_running()
            if until and until():
                return None
            time.sleep(0.05 if until else 0.25)
        return 0

    def _schedule_restart(self, child: Child, status: int) -> None:
        steady = time.monotonic() - child.started_at > STEADY_SECONDS
        child.delay = 0 if steady else min(2 * child.delay + 0.1, 5)
        child.process, child.due_at = None, time.monotonic() + child.delay
        log.warning("%s ended with status %d; restarting it", child.name, status)

    def _interrupt(self, *_: object) -> None:
        self._interruptions += 1

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        """Ask first. A second Ctrl-C, or a child that takes too long, ends it at once."""
        process.terminate()
        process.send_signal(signal.SIGCONT)
        deadline, interruptions = time.monotonic() + STOP_SECONDS, self._interruptions
        while process.poll() is None and time.monotonic() < deadline and self._interruptions == interruptions:
            time.sleep(0.02)
        _end_group(process)
        process.wait()


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """The process, and those that it forked. Each child leads a group of its own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)
