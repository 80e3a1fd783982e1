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

from denoised.client.connection import Connection, Stopped, Unacceptable
from denoised.client.picture_set import Manifest, PictureSet, folder_name, open_set, read_manifest
from denoised.errors import UserError
from denoised.files import locked, write_whole
from denoised.jobs.request import MAX_IMAGES, seed_of

log = logging.getLogger(__name__)

JOBS_PER_WORKER = 4
MOST_JOBS = 64
MOST_FAILURES = 20
# A job is as large as these allow, so that its zip stays small and its progress is not long lost.
JOB_PIXELS = 128 * 32 * 32
JOB_EVALUATIONS = 4096
FEWEST_IMAGES_PER_JOB = 8
RECOUNT_SECONDS = 10

Document = dict[str, Any]
Advance = Callable[[float], None]  # Moves the progress bar by a number of pictures.


class SetBuilder:
    def __init__(self, connection: Connection, uploads: dict[str, bytes]) -> None:
        self._connection, self._uploads = connection, uploads
        self._failures: list[str] = []
        self._refusals: list[str] = []
        self._withheld: list[int] = []  # Seeds.

    def fill(self, folder: Path, n: int, fields: Document, balanced: bool, prompts: list[str]) -> int:
        """Returns how many pictures were missing."""
        if earlier := read_manifest(folder):
            fields = earlier.request | {"seed": earlier.seed} | fields
            balanced, prompts = balanced or bool(earlier.class_folders), prompts or earlier.prompts
        if prompts and "prompt" in fields:
            raise UserError(
                "a set has either one --prompt or a file of --prompts; leave one out, or choose another --out"
            )
        # The server checks the request and resolves its defaults.
        trial = self._submit(fields | {"n": 1} | ({"prompt": prompts[0]} if prompts else {}))
        self._delete(trial)
        manifest = self._manifest(trial["request"], n, balanced, prompts)
        with locked(folder, "another `denoised generate` is filling it"):
            picture_set = open_set(folder, manifest)
            missing = sum(count for _, count in picture_set.missing(n))
            card = self._card(manifest.request) | {
                k: v for k, v in manifest.request.items() if k in ("width", "height")
            }
            size = 1 if prompts else _job_size(card, trial["progress"]["total"], missing)
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
                task = bar.add_task("drawing", total=n, completed=n - missing)
                try:
                    self._run_jobs(picture_set, size, partial(bar.advance, task))
                finally:
                    picture_set.write_captions()
        if reasons := self._why_missing():
            raise UserError(f"{len(reasons):,} of the {n:,} pictures are missing; {reasons[0]}")
        return missing

    def _why_missing(self) -> list[str]:
        withheld = [
            f"the model's safety checker withheld seed {seed}, and would again; a larger -n draws others"
            for seed in sorted(self._withheld)
        ]
        return [*self._failures, *self._refusals, *withheld]

    def _manifest(self, resolved: Document, n: int, balanced: bool, prompts: list[str]) -> Manifest:
        varying = ("n", "seed", "prompt") if prompts else ("n", "seed")
        request = {name: value for name, value in resolved.items() if name not in varying}
        card = self._card(request)
        if balanced and ("label" in request or not card["classes"]):
            raise UserError("--balanced needs a model with classes, and no --label")
        if "precision" not in request:  # Pinned, so that workers of different precisions do not mix the set.
            while not card["precisions"]:
                time.sleep(RECOUNT_SECONDS)
                card = self._card(request)
            request["precision"] = card["precisions"][0]
        return Manifest(
            request=request,
            seed=resolved["seed"],
            n=n,
            prompts=prompts,
            class_folders=[folder_name(name) for name in card["classes"]] if balanced else [],
            uploads={name: hashlib.sha256(file).hexdigest() for name, file in self._uploads.items()},
        )

    def _run_jobs(self, picture_set: PictureSet, size: int, advance: Advance) -> None:
        running: set[Future[None]] = set()
        most_running, counted_at = 0, -math.inf
        with ThreadPoolExecutor(MOST_JOBS) as pool:
            try:
                for seed, count in picture_set.missing(size):
                    if time.monotonic() - counted_at > RECOUNT_SECONDS:
                        workers = max(self._card(picture_set.manifest.request)["workers"], 1)
                        most_running, counted_at = min(JOBS_PER_WORKER * workers, MOST_JOBS), time.monotonic()
                    running = _wait_for(running, until_below=most_running)
                    running.add(pool.submit(self._fetch, picture_set, seed, count, advance))
                _wait_for(running, until_below=1)
            finally:
                self._connection.stopping.set()  # After Ctrl-C or an error, each thread deletes its job.

    def _fetch(self, picture_set: PictureSet, seed: int, count: int, advance: Advance) -> None:
        shown = 0

        def show(fraction: float) -> None:
            nonlocal shown
            pictures = int(fraction * count)
            advance(pictures - shown)
            shown = pictures

        outcome = None
        while outcome is None:  # Again if the server has lost the job.
            try:
                job = self._submit(picture_set.manifest.request_for(seed, count))
            except Unacceptable as error:
                if not picture_set.manifest.prompts:
                    raise
                return self._note_refusal(f"{picture_set.manifest.prompt_of(seed)!r:.60}: {error}")
            try:
                outcome = self._await_end(job, show)
                if (
                    outcome
                    and outcome["status"] == "succeeded"
                    and outcome["images"]
                    and not self._save(job, picture_set)
                ):
                    outcome = None
            finally:
                self._delete(job)
        for index in outcome["withheld"]:
            self._withheld.append(outcome["seeds"][index])
        if outcome["status"] == "canceled":
            raise UserError("someone else cancelled one of the jobs")
        if outcome["status"] == "failed":
            show(0)
            self._isolate_failure(picture_set, seed, count, advance, outcome["error"])

    def _note_refusal(self, reason: str) -> None:
        """One bad caption costs the set only its own pictures."""
        if reason not in self._refusals:
            log.warning("skipping %s", reason)
        self._refusals.append(reason)

    def _isolate_failure(self, picture_set: PictureSet, seed: int, count: int, advance: Advance, reason: str) -> None:
        """Halve a failed job until its bad seeds are alone, so that they cost the set nothing else."""
        if count > 1:
            self._fetch(picture_set, seed, count // 2, advance)
            self._fetch(picture_set, seed_of(seed, count // 2), count - count // 2, advance)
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
            if job["waiting_for"]:
                self._connection.complain(f"waiting for {job['waiting_for']}")
            show(job["progress"]["fraction"])
        return job

    def _save(self, job: Document, picture_set: PictureSet) -> bool:
        response = self._connection.send("GET", f"v1/jobs/{job['id']}/images.zip", may_be_gone=True)
        if response.is_success:
            archive = zipfile.ZipFile(io.BytesIO(response.content))
            for member in archive.namelist():
                write_whole(picture_set.path_of(int(Path(member).stem)), archive.read(member))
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


def _job_size(card: Document, evaluations_per_image: int, missing: int) -> int:
    by_pixels = JOB_PIXELS // (card["width"] * card["height"])
    by_work = JOB_EVALUATIONS // max(evaluations_per_image, 1)
    preferred = max(min(by_pixels, by_work), FEWEST_IMAGES_PER_JOB)
    share_of_a_worker = math.ceil(missing / max(card["workers"], 1))
    return max(min(preferred, share_of_a_worker, MAX_IMAGES), 1)


def _wait_for(running: set[Future[None]], until_below: int) -> set[Future[None]]:
    while len(running) >= until_below:
        done, running = wait(running, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()
    return running
