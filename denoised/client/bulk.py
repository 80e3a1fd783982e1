"""Fill a folder with pictures: split the work into jobs, keep every worker busy, save what comes back."""

import hashlib
import io
import logging
import math
import secrets
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from rich.progress import MofNCompleteColumn, Progress

from denoised.client.collection import Collection, Manifest, folder_name, open_collection, read_manifest
from denoised.client.connection import Connection, Stopped
from denoised.errors import UserError
from denoised.files import locked, write_whole
from denoised.jobs.request import seed_of

log = logging.getLogger(__name__)

JOBS_PER_WORKER = 4
MOST_JOBS = 64
MOST_FAILURES = 20
JOB_PIXELS = 128 * 32 * 32
JOB_EVALUATIONS = 4096
RECOUNT_SECONDS = 10

Document = dict[str, Any]


class Bulk:
    def __init__(self, connection: Connection, uploads: dict[str, bytes]) -> None:
        self._connection, self._uploads = connection, uploads
        self._failures: list[str] = []

    def fill(self, folder: Path, n: int, fields: Document, balanced: bool) -> int:
        """Returns how many pictures were missing."""
        earlier = read_manifest(folder)
        if earlier:
            fields, balanced = (
                earlier.request | {"seed": earlier.seed} | fields,
                balanced or bool(earlier.class_folders),
            )
        # A trial job has the server check the request and settle its defaults.
        trial = self._submit(fields | {"n": 1})
        self._delete(trial)
        request = {name: value for name, value in trial["request"].items() if name not in ("n", "seed")}
        card = self._card(request)
        if "precision" not in request:  # Pinned, so that workers of different precisions do not mix the set.
            while not card["precisions"]:
                time.sleep(RECOUNT_SECONDS)
                card = self._card(request)
            request["precision"] = card["precisions"][0]
        if balanced and ("label" in request or not card["classes"]):
            raise UserError("--balanced needs a model with classes, and no --label")
        manifest = Manifest(
            request=request,
            seed=trial["request"]["seed"],
            n=n,
            class_folders=[folder_name(name) for name in card["classes"]] if balanced else [],
            uploads={name: hashlib.sha256(file).hexdigest() for name, file in self._uploads.items()},
        )
        with locked(folder, "another `denoised generate` is filling it"):
            collection = open_collection(folder, manifest)
            missing = sum(count for _, count in collection.missing(n))
            by_pixels = JOB_PIXELS // (card["width"] * card["height"])
            by_work = JOB_EVALUATIONS // max(trial["progress"]["total"], 1)
            size = min(max(min(by_pixels, by_work), 8), 256, math.ceil(missing / max(card["workers"], 1)))
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
                task = bar.add_task("drawing", total=n, completed=n - missing)
                self._run_jobs(collection, max(size, 1), partial(bar.advance, task))
        if self._failures:
            raise UserError(f"all but {len(self._failures)} are drawn; {self._failures[0]}")
        return missing

    def _run_jobs(self, collection: Collection, size: int, advance: Callable[[float], None]) -> None:
        running: set[Future[None]] = set()
        most, counted_at = 0, -math.inf
        with ThreadPoolExecutor(MOST_JOBS) as pool:
            try:
                for seed, count in collection.missing(size):
                    if time.monotonic() - counted_at > RECOUNT_SECONDS:
                        workers = max(self._card(collection.manifest.request)["workers"], 1)
                        most, counted_at = min(JOBS_PER_WORKER * workers, MOST_JOBS), time.monotonic()
                    running = _settle(running, until_below=most)
                    running.add(pool.submit(self._fetch, collection, seed, count, advance))
                _settle(running, until_below=1)
            finally:
                self._connection.stopping.set()  # After Ctrl-C or an error, each thread deletes its job.

    def _fetch(self, collection: Collection, seed: int, count: int, advance: Callable[[float], None]) -> None:
        shown = 0

        def show(fraction: float) -> None:
            nonlocal shown
            advance(-shown + (shown := int(fraction * count)))

        outcome = None
        while outcome is None:  # Again if the server has lost the job.
            job = self._submit(collection.manifest.request | {"seed": seed, "n": count})
            try:
                outcome = self._await_end(job, show)
                if outcome and outcome["status"] == "succeeded" and not self._save(job, collection):
                    outcome = None
            finally:
                self._delete(job)
        if outcome["status"] == "canceled":
            raise UserError("someone else cancelled one of the jobs")
        if outcome["status"] == "failed":
            show(0)
            self._go_around(collection, seed, count, advance, outcome["error"])

    def _go_around(
        self, collection: Collection, seed: int, count: int, advance: Callable[[float], None], reason: str
    ) -> None:
        """Halve a failed job until its bad seeds are alone, so that they cost the set nothing else."""
        if count > 1:
            self._fetch(collection, seed, count // 2, advance)
            self._fetch(collection, seed_of(seed, count // 2), count - count // 2, advance)
            return
        self._failures.append(f"seed {seed} failed: {reason}")
        if len(self._failures) >= MOST_FAILURES:
            raise UserError(f"giving up after {MOST_FAILURES} failures; {self._failures[0]}")

    def _await_end(self, job: Document, show: Callable[[float], None]) -> Document | None:
        while not job["finished_at"]:
            if self._connection.stopping.is_set():
                raise Stopped
            response = self._connection.send(
                "GET", f"v1/jobs/{job['id']}", may_be_gone=True, headers={"Prefer": "wait=1"}
            )
            if response.is_error:
                return None
            job = response.json()
            show(job["progress"]["fraction"])
        return job

    def _save(self, job: Document, collection: Collection) -> bool:
        response = self._connection.send("GET", f"v1/jobs/{job['id']}/images.zip", may_be_gone=True)
        if response.is_success:
            archive = zipfile.ZipFile(io.BytesIO(response.content))
            for member in archive.namelist():
                write_whole(collection.path_of(int(Path(member).stem)), archive.read(member))
        return response.is_success

    def _submit(self, fields: Document) -> Document:
        post = partial(self._connection.send, "POST", headers={"Idempotency-Key": secrets.token_hex(16)})
        if self._uploads:
            return post("v1/edit", data=fields, files=self._uploads).json()
        return post("v1/generate", json=fields).json()

    def _delete(self, job: Document) -> None:
        with suppress(Stopped, UserError, httpx.HTTPError):  # It would expire anyway.
            self._connection.send("DELETE", f"v1/jobs/{job['id']}", may_be_gone=True)

    def _card(self, request: Document) -> Document:
        for card in self._connection.send("GET", "v1/models").json()["models"]:
            fingerprints = [card["fingerprint"], *card["earlier_fingerprints"]]
            if card["name"] == request["model"] and request["fingerprint"] in fingerprints:
                if not card["workers"]:
                    log.warning("no worker is serving %r; waiting for one", card["name"])
                return card
        raise UserError(f"{request['model']} has been replaced on the server, so this set cannot be continued")


def _settle(running: set[Future[None]], until_below: int) -> set[Future[None]]:
    while len(running) >= until_below:
        done, running = wait(running, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()
    return running
