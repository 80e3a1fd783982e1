"""Read docker-compose.yml through compose, and run its services from the built images with buildah."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.deployment import ROOT, Deployment, environment, free_port

BUILDAH = ROOT / "scripts/own-buildah"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def configuration(**variables):
    command = ["docker-compose", "--env-file", os.devnull, "--profile", "cpu", "config"]
    return subprocess.run(command, cwd=ROOT, env=environment() | variables, capture_output=True, text=True)


def services(**variables):
    result = configuration(**variables)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)["services"]


def buildah(*arguments):
    return subprocess.run([BUILDAH, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Stack(Deployment):
    """Each service as compose describes it, but on loopback and with its volumes in `folder`.

    Redis's image needs a registry, so its command and health check run on the host.
    """

    def __init__(self, folder, **variables):
        super().__init__(folder)
        self.services = services(**variables)
        self.redis_port, self.api_port = free_port(), free_port()
        self._containers = {}

    def __exit__(self, *_):
        # Killing buildah would leave the program that it runs.
        inside = [child for process in self.processes for child in descendants(process)]
        for child in inside:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        super().__exit__()
        psutil.wait_procs(inside, timeout=10)
        for container in self._containers.values():
            buildah("rm", container)

    def start(self, name):
        command = self.services[name]["command"]
        if name == "redis":
            (data := self.volume("redis")).mkdir(exist_ok=True)
            return self.spawn([*command, "--bind", "127.0.0.1", "--port", self.redis_port], cwd=data)
        return self.spawn(self._inside(name, command))

    def run(self, name, *command):
        """Run a command, by default the service's own, in the service's container until it ends."""
        command = self._inside(name, command or self.services[name]["command"])
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)

    def is_healthy(self, name):
        kind, *test = map(self._on_loopback, self.services[name]["healthcheck"]["test"])
        command = ["sh", "-c", *test] if kind == "CMD-SHELL" else test
        if name == "redis":
            programs = Path(shutil.which("redis-server")).resolve().parent  # redis-cli may not be on the PATH.
            variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
            return subprocess.run(command, env=variables, capture_output=True).returncode == 0
        return self.run(name, *command).returncode == 0

    def volume(self, source):
        return self.folder / Path(source).name

    def _on_loopback(self, text):
        for original, local in {
            "redis:6379": f"127.0.0.1:{self.redis_port}",
            "redis-cli": f"redis-cli -p {self.redis_port}",
            ":8000": f":{self.api_port}",
            "0.0.0.0": "127.0.0.1",
        }.items():
            text = text.replace(original, local)
        return text

    def _inside(self, name, command):
        service, container = self.services[name], self._container(name)
        given = {variable: value for variable, value in service["environment"].items() if value is not None}
        variables = {variable: self._on_loopback(value) for variable, value in given.items()}
        if "ports" in service:
            variables["DENOISED_PORT"] = self.api_port
        # The container reaches the Hub as this host does.
        variables |= {variable: value for variable, value in os.environ.items() if variable.startswith("HF_HUB_")}
        variables["SSL_CERT_FILE"] = CERTIFICATES
        options = [f"--volume={os.environ.get('SSL_CERT_FILE', CERTIFICATES)}:{CERTIFICATES}:ro"]
        options += [f"--env={variable}={value}" for variable, value in variables.items()]
        for volume in service.get("volumes", []):
            mode = "ro" if volume.get("read_only") else "rw"
            options.append(f"--volume={self.volume(volume['source'])}:{volume['target']}:{mode}")
        if "user" in service:
            options.append(f"--user={service['user']}")
        return [BUILDAH, "run", *options, container, "--", *command]

    def _container(self, name):
        if name not in self._containers:
            image = f"localhost/denoised-{self.services[name]['build']['target']}"
            self._containers[name] = buildah("from", "--pull-never", image)
            for volume in self.services[name].get("volumes", []):
                self._make_volume(volume, Path(buildah("mount", self._containers[name])))
        return self._containers[name]

    def _make_volume(self, volume, image_root):
        """As Docker does: a named volume begins as a copy of the image's folder, and any other as root's."""
        folder, original = self.volume(volume["source"]), image_root / volume["target"].lstrip("/")
        if folder.exists():
            return
        if volume["type"] == "volume" and original.exists():
            subprocess.run(["cp", "--archive", original, folder], check=True)
        else:
            folder.mkdir(mode=0o755)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
