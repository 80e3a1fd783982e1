"""One long-lived process for one device: the engines on the main thread, everything else beside them."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

import torch

from denoised.jobs.scripts import Unreachable
from denoised.jobs.shift import Shift
from denoised.model.devices import is_out_of_memory
from denoised.model.loading import repertoire_of
from denoised.model.network import load_network
from denoised.model.samplers import FLOW_SAMPLERS
from denoised.settings import ModelSpec, Settings
from denoised.worker.courier import RETRY_SECONDS, Courier
from denoised.worker.engine import Engine
from denoised.worker.holding import Holding
from denoised.worker.served import ServedModel

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1
OUT_OF_MEMORY_TRIES = 20
REGROW_SECONDS = 30


def load(spec: ModelSpec, settings: Settings) -> ServedModel:
    network = load_network(spec.source, settings)
    repertoire = repertoire_of(network)
    log.info(
        "%s on %s: %s %s, batches of %d",
        spec.name,
        network.device,
        network.form,
        network.precision,
        network.batch,
    )
    model = ServedModel(spec.name, repertoire, network, network.batch, network.precision, network.signature)
    if unsafe := model.card.unsafe_samplers:
        log.info("%s seems briefly trained: %s draw noise from it, and are not offered", spec.name, ", ".join(unsafe))
    if not repertoire.flow_is_safe and repertoire.general_sampler in FLOW_SAMPLERS:
        log.warning("%s's denoised.json names %s, which draws noise from it", spec.name, repertoire.general_sampler)
    return model


class Worker:
    def __init__(self, models: Sequence[ServedModel], settings: Settings) -> None:
        self._models, self._settings, self._shift = models, settings, Shift(settings)
        self._inbox: SimpleQueue[Holding | None] = SimpleQueue()  # None asks the engines to stop.
        self._courier = Courier(self._shift, models, self._inbox.put, self._make_room)
        self._turn_began: float | None = None
        self._failed_allocations = 0
        self._resized_at = 0.0
        self._left = threading.Event()

    def run(self) -> int:
        """Serve until SIGTERM or SIGINT, then hand every job back. Returns the exit status.

        Any other error, a sticky CUDA error among them, ends the process without handing back: the loss
        must count, or a job that causes it would go round for ever.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._inbox.put(None))
        courier, heart, _, _ = map(_start, (self._courier.run, self._beat, self._listen, self._watch))
        while self._admit_arrivals():
            for model in self._models:
                if model.engine.tasks:
                    self._turn(model.engine)
        self._courier.stop()
        courier.join()
        self._left.set()
        heart.join()
        return int(self._failed_allocations >= OUT_OF_MEMORY_TRIES)

    def _admit_arrivals(self) -> bool:
        """Blocks while there is nothing to do. Returns whether to go on."""
        while not self._inbox.empty() or not any(model.engine.tasks for model in self._models):
            holding = self._inbox.get()
            if holding is None:
                return False
            holding.model.engine.add(holding.task)
        return True

    def _turn(self, engine: Engine) -> None:
        self._turn_began = time.monotonic()
        try:
            if engine.turn():
                self._courier.wake()
            self._failed_allocations = 0
            if engine.batch < engine.full_batch and time.monotonic() - self._resized_at > REGROW_SECONDS:
                self._resize(engine, min(2 * engine.batch, engine.full_batch))
        except (RuntimeError, MemoryError) as error:
            self._make_room(error)
        finally:
            self._turn_began = None

    def _make_room(self, error: Exception) -> None:
        """After a failed allocation on any thread; any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        self._failed_allocations += 1
        if self._failed_allocations >= OUT_OF_MEMORY_TRIES:
            self._inbox.put(None)
        for model in self._models:
            self._resize(model.engine, max(model.engine.batch // 2, 1))
        log.warning("out of memory: trying again with batches of %d", max(model.engine.batch for model in self._models))
        torch.cuda.empty_cache()
        time.sleep(RETRY_SECONDS)

    def _resize(self, engine: Engine, batch: int) -> None:
        engine.batch, self._resized_at = batch, time.monotonic()

    def _beat(self) -> None:
        reachable = None
        while True:
            try:
                claims = [holding.claim for holding in self._courier.held.copy().values()]
                self._shift.heartbeat([model.offer for model in self._models], claims)
                self._courier.wake()
                self._shift.sweep()
                if not reachable:
                    log.info("worker %s is serving", self._shift.name)
                reachable = True
            except Unreachable as error:
                if reachable is not False:
                    log.warning("waiting for Redis: %s", error)
                reachable = False
            if self._left.wait(HEARTBEAT_SECONDS if reachable else RETRY_SECONDS):
                break
        with suppress(Unreachable):
            self._shift.sign_off()

    def _listen(self) -> None:
        while True:
            with suppress(Unreachable):
                self._shift.listen(self._courier.wake)
            time.sleep(RETRY_SECONDS)

    def _watch(self) -> None:
        while not self._left.wait(HEARTBEAT_SECONDS):
            began = min(filter(None, (self._turn_began, self._courier.busy_since)), default=None)
            if began and time.monotonic() - began > self._settings.watchdog_seconds:
                log.critical("a step has hung for %g s; exiting", self._settings.watchdog_seconds)
                os._exit(1)


def _start(loop: Callable[[], None]) -> threading.Thread:
    """A worker that has lost one of its threads would hold jobs and never finish them."""

    def run_or_die() -> None:
        try:
            loop()
        except BaseException:
            log.critical("exiting after an error", exc_info=True)
            os._exit(1)

    thread = threading.Thread(target=run_or_die, daemon=True)
    thread.start()
    return thread
