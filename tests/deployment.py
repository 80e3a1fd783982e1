"""Real Redis, API and worker processes on loopback, for tests and benchmarks."""

import io
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from denoised.queue.private_redis import PrivateRedis

DENOISED = [sys.executable, "-m", "denoised"]
ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(check, seconds=30, pause=0.05):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError, redis.ConnectionError):
            if result := check():
                return result
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(pause)


def environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DENOISED_")}
    kept = {name: os.environ[name] for name in ["DENOISED_CACHE_DIR"] if name in os.environ}
    return inherited | kept | {f"DENOISED_{name.upper()}": str(value) for name, value in settings.items()}


def check_out(revision, folder):
    """The package as it was then, in a folder for PYTHONPATH."""
    archive = subprocess.run(["git", "archive", revision, "denoised"], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as code:
        code.extractall(folder, filter="data")
    return folder


def run(*arguments, cwd=None, seconds=300, **settings):
    command = [*DENOISED, *map(str, arguments)]
    variables = environment(**settings)
    return subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=seconds)


class Client(httpx.Client):
    def __init__(self, url, key=None):
        super().__init__(base_url=url, timeout=120, headers={"Authorization": f"Bearer {key}"} if key else {})

    def submit(self, **fields):
        response = self.post("/v1/generate", json=fields)
        assert response.status_code == 202, response.text
        return response.json()

    def job(self, job):
        return self.get(f"/v1/jobs/{job['id']}").json()

    def when(self, job, condition, seconds=30):
        return eventually(lambda: "id" in (now := self.job(job)) and condition(now) and now, seconds)

    def running(self, job):
        return self.when(job, lambda now: now["progress"]["done"] > 0)

    def ended(self, job):
        return self.when(job, lambda now: now["finished_at"], 120)

    def pictures(self, job):
        job = self.ended(job)
        assert job["status"] == "succeeded", job["error"]
        return [self.get(image["url"]).content for image in job["images"]]

    def draw(self, **fields):
        return self.pictures(self.submit(**fields))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if (s.name, s.labels) == (f"denoised_{name}", labels)), None)

    def workers(self):
        return max((card["workers"] for card in self.get("/v1/models").json().get("models", [])), default=0)


class Deployment:
    """Starts processes, logs each to a file in `folder`, and ends them all on exit."""

    def __init__(self, folder, data_folder=None, **settings):
        self.folder, self.data_folder = Path(folder), Path(data_folder or folder)
        self._private = PrivateRedis(self.data_folder)
        self.results = self.data_folder / "results"
        self.settings = {"redis_url": self._private.url, "results_url": self.results.as_uri(), **settings}
        self.redis = redis.Redis.from_url(self._private.url)
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            kill_with_children(process)
        self.redis.close()

    def spawn(self, command, env=None, cwd=ROOT):
        log = self.folder / f"{len(self.processes)}.log"
        process = self.start_process(list(map(str, command)), env or environment(**self.settings), cwd, log)
        process.log = log
        self.processes.append(process)
        return process

    def start_process(self, command, env, cwd, log):
        with log.open("w") as output:
            return subprocess.Popen(command, env=env, stdout=output, stderr=output, cwd=cwd)

    def start_redis(self):
        process = self.spawn(self._private.command)
        eventually(self._private.answers)
        return process

    def start_api(self, port=None, key=None, **settings):
        port = port or free_port()
        process = self.spawn([*DENOISED, "api", "--port", port], environment(**self.settings | settings))
        process.port, process.client = port, Client(f"http://127.0.0.1:{port}", key)
        eventually(lambda: process.client.get("/healthz").is_success)
        return process

    def start_worker(self, *models, rig=None, wait=True, **settings):
        """`rig` runs the worker of `rigged_worker` instead, with those arguments."""
        command = [sys.executable, "-m", "tests.rigged_worker", *models, *rig] if rig is not None else None
        command = command or [*DENOISED, "worker", *(f"--model={model}" for model in models)]
        process = self.spawn(command, environment(**self.settings | settings))
        if wait:
            self.await_log(process, "is serving")
        return process

    def await_log(self, process, text, seconds=600):
        eventually(lambda: text in process.log.read_text() or process.poll() is not None, seconds)
        assert text in process.log.read_text(), process.log.read_text()

    def start_webhooks(self, **settings):
        process = self.spawn([*DENOISED, "webhooks"], environment(**self.settings | settings))
        self.await_log(process, "delivers webhooks")
        return process

    def objects(self):
        """In the folder store."""
        return sorted(path for path in self.results.iterdir() if not path.name.startswith("."))

    def logs(self):
        return "".join(process.log.read_text() for process in self.processes)


def megabytes(process, field="VmRSS"):
    """Resident now, or with "VmHWM", at its peak."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def family_of(process):
    """It and its descendants, while it runs."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            return [parent, *parent.children(recursive=True)]
    return []


def kill_with_children(process):
    for each in family_of(process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def pause(process):
    process.send_signal(signal.SIGSTOP)


def resume(process):
    process.send_signal(signal.SIGCONT)
