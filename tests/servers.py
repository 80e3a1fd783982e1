"""What tests set up around the product: an S3 server, webhook receivers and a small disk."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from standardwebhooks import Webhook

from tests.deployment import eventually, free_port

WEBHOOK_SECRET = "whsec_" + "c2VjcmV0" * 4
S3_KEY, S3_SECRET, BUCKET = "tester", "s3-secret", "pictures"


class SeaweedFS:
    """One bucket that needs a key. `variables` are what a client of it needs."""

    def __init__(self, deployment):
        self._deployment, folder = deployment, deployment.folder / "seaweed"
        folder.mkdir()
        identity = {
            "name": S3_KEY,
            "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        self._ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self._command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        self._command += [f"-{name}={port}" for name, port in self._ports.items()]
        self._command += [f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0", "-master.telemetry=false"]
        self._command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=10MiB"]
        self._command += ["-master.raftHashicorp", "-master.electionTimeout=500ms"]
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": S3_KEY,
            "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        }

    def start(self):
        self.process = self._deployment.spawn(self._command, cwd=self._deployment.folder)
        bucket = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/"
        eventually(lambda: httpx.post(bucket).status_code in (201, 409), 120, 0.2)
        eventually(lambda: httpx.get(self.variables["AWS_ENDPOINT_URL"]), 120, 0.2)


class Receiver(ThreadingHTTPServer):
    """Checks each signature. A path is answered by `answers[path]`: statuses in turn, and then 204.

    A path that starts with /slow is answered only after `slow_seconds`.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, slow_seconds=3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.answers, self.requests, self.slow_seconds = {}, [], slow_seconds
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def url(self, path="/"):
        return f"http://{self.host}{path}"

    def about(self, job):
        return [request for request in self.requests if request["job"]["id"] == job["id"]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        job = Webhook(WEBHOOK_SECRET).verify(body, dict(self.headers))
        request = {"job": job, "path": self.path, "id": self.headers["webhook-id"], "at": time.monotonic()}
        self.server.requests.append(request)
        if self.path.startswith("/slow"):
            time.sleep(self.server.slow_seconds)
        statuses = self.server.answers.get(self.path)
        with suppress(OSError):  # The sender may have been killed.
            self.send_response(statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/redirected")
            self.end_headers()

    def log_message(self, *_):
        pass


class CannotMount(Exception):
    pass


@contextmanager
def small_disk(folder, megabytes):
    """A file system in memory, mounted on the folder. It needs root."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    mounting = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder], capture_output=True
    )
    if mounting.returncode:
        raise CannotMount(mounting.stderr.decode())
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill_disk(folder):
    """Returns the file that takes all the free space."""
    filler = Path(folder, "filler")
    with suppress(OSError), filler.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    return filler
