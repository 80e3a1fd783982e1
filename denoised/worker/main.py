"""One long-lived process for one device: the engines on the main thread, everything else beside them."""

import json
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

import torch

from denoised.model.cards import cards_of
from denoised.model.loading import load_runner, pipeline_for
from denoised.model.memory_errors import is_out_of_memory
from denoised.model.sampling.samplers import follows_flow
from denoised.outage import Outage
from denoised.queue.connection import Connection
from denoised.queue.scripts import Unreachable
from denoised.queue.sweeper import sweep
from denoised.queue.worker import WorkerQueue
from denoised.results.storage import Storage
from denoised.settings import ModelSpec, Settings
from denoised.worker.engine import Engine
from denoised.worker.io_loop import RETRY_SECONDS, IOLoop, ServedModel
from denoised.worker.task import Task
from denoised.worker.turns import Turns

log = logging.getLogger(__name__)

OUT_OF_MEMORY_TRIES = 20
REGROW_SECONDS = 30
BACKLOG_SECONDS = 0.005


def load(spec: ModelSpec, settings: Settings) -> ServedModel:
    runner = load_runner(spec.source, settings)
    if runner.device.type == "cuda":
        torch.set_num_threads(1)  # What is left for the host is small, and idle threads would spin.
    log.info("%s on %s: %s %s, batches of %d", spec.name, runner.device, runner.form, runner.precision, runner.batch)
    pipeline = pipeline_for(runner)
    pipeline.warm_up()
    cards, samplers = cards_of(spec.name, pipeline), pipeline.samplers
    if unsafe := cards[0].unsafe_samplers:
        log.info("%s seems briefly trained: %s give noisy pictures, and are not offered", spec.name, ", ".join(unsafe))
    if not samplers.flow_is_safe and follows_flow(samplers.general_sampler):
        log.warning("%s's denoised.json names %s, which gives noisy pictures", spec.name, samplers.general_sampler)
    encoder = pipeline.checkpoint.text_encoder
    return ServedModel(cards, Engine(pipeline), json.dumps(encoder.tokenizer_files).encode() if encoder else b"")


class Worker:
    def __init__(self, models: Sequence[ServedModel], connection: Connection, storage: Storage) -> None:
        self._models, self._settings = models, connection.settings
        self._connection, self._queue = connection, WorkerQueue(connection, storage.store.id)
        self._engines = [model.engine for model in models]
        self._inbox: SimpleQueue[tuple[Task, Engine] | None] = SimpleQueue()  # None asks the engines to stop.
        self._io_loop = IOLoop(self._queue, storage, models, self._settings.save_seconds, self._admit, self._make_room)
        self._turns = Turns()
        self._turn_began: float | None = None
        self._failed_allocations = 0
        self._resized_at = 0.0
        self._stopped = threading.Event()

    def run(self) -> int:
        """Serve until SIGTERM or SIGINT, then hand every job back. Returns the exit status.

        Any other error, a sticky CUDA error among them, ends the process without handing back: the loss
        must count, or a job that causes it would go round for ever.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._inbox.put(None))
        io_thread, heartbeat_thread = _start(self._io_loop.run), _start(self._send_heartbeats)
        _start(self._listen_for_jobs)
        _start(self._watch_for_hangs)
        while self._take_arrivals():
            working = [engine for engine in self._engines if engine.scheduler.has_work]
            if working:
                self._turn(self._turns.next_of(working))
            else:
                time.sleep(BACKLOG_SECONDS)
        self._io_loop.stop()
        io_thread.join()
        self._stopped.set()
        heartbeat_thread.join()
        return int(self._failed_allocations >= OUT_OF_MEMORY_TRIES)

    def _admit(self, task: Task, engine: Engine) -> None:
        self._inbox.put((task, engine))

    def _take_arrivals(self) -> bool:
        """Blocks while there is nothing to do. Returns whether to go on."""
        while not self._inbox.empty() or not any(engine.scheduler.tasks for engine in self._engines):
            arrival = self._inbox.get()
            if arrival is None:
                return False
            task, engine = arrival
            engine.scheduler.add(task)
        return True

    def _turn(self, engine: Engine) -> None:
        self._turn_began = began = time.monotonic()
        try:
            if engine.turn():
                self._io_loop.wake()
            self._failed_allocations = 0
            batch, full_batch = engine.scheduler.batch, engine.pipeline.batch
            if batch < full_batch and time.monotonic() - self._resized_at > REGROW_SECONDS:
                self._resize(engine, min(2 * batch, full_batch))
        except (RuntimeError, MemoryError) as error:
            self._make_room(error)
        finally:
            self._turn_began = None
            self._turns.charge(engine, time.monotonic() - began)

    def _make_room(self, error: Exception) -> None:
        """After a failed allocation on any thread; any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        self._failed_allocations += 1
        if self._failed_allocations >= OUT_OF_MEMORY_TRIES:
            self._inbox.put(None)
        for engine in self._engines:
            self._resize(engine, max(engine.scheduler.batch // 2, 1))
        largest = max(engine.scheduler.batch for engine in self._engines)
        log.warning("out of memory: trying again with batches of %d", largest)
        torch.cuda.empty_cache()
        time.sleep(RETRY_SECONDS)

    def _resize(self, engine: Engine, batch: int) -> None:
        engine.scheduler.batch, self._resized_at = batch, time.monotonic()

    def _send_heartbeats(self) -> None:
        was_serving, outage = False, Outage("Redis")
        while True:
            with outage.trying(Unreachable):
                claims = [task.claim for task in self._io_loop.held.copy()]
                self._queue.heartbeat([model.offer for model in self._models], claims)
                self._io_loop.wake()
                sweep(self._connection)
                if not was_serving:
                    log.info("worker %s is serving", self._queue.name)
            was_serving = not outage.is_on
            if self._stopped.wait(RETRY_SECONDS if outage.is_on else self._settings.heartbeat_seconds):
                break
        with suppress(Unreachable):
            self._queue.sign_off()

    def _listen_for_jobs(self) -> None:
        while True:
            with suppress(Unreachable):
                self._queue.listen(self._io_loop.wake)
            time.sleep(RETRY_SECONDS)

    def _watch_for_hangs(self) -> None:
        while not self._stopped.wait(self._settings.heartbeat_seconds):
            began = min(filter(None, (self._turn_began, self._io_loop.busy_since)), default=None)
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
