"""docker-compose.yml without an engine: each service's own command and environment, run directly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deployment import ROOT, Client, Deployment, environment, eventually, free_port


def configuration(**settings):
    command = ["docker-compose", "--profile", "cpu", "config"]
    return subprocess.run(command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True)


@pytest.fixture
def services(tiny):
    return yaml.safe_load(configuration(api_keys="key", models=tiny).stdout)["services"]


def test_it_needs_a_key_and_keeps_redis_private(services):
    assert "DENOISED_API_KEYS" in configuration().stderr
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert all({"healthcheck", "restart", "stop_grace_period"} <= service.keys() for service in services.values())
    assert services["worker"]["command"] == services["worker-cpu"]["command"]
    assert services["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] in ("all", -1)


def api_environment(folder):
    """What the API image's own pip commands install, and nothing more."""
    stages = (ROOT / "docker/Dockerfile").read_text().partition("FROM base AS worker")[0]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    for line in filter(lambda line: line.startswith("RUN pip install"), stages.splitlines()):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            folder / "bin/python",
            *line.split()[2:],
            "--no-compile",
        ]
        subprocess.run([*pip, "--constraint", "constraints.txt"], cwd=ROOT, check=True, capture_output=True)
    assert not list(folder.glob("lib/*/site-packages/torch"))
    return folder / "bin"


def test_the_services_work_together_and_survive_redis(services, tmp_path):
    redis_port, api_port = free_port(), free_port()
    programs = {"api": api_environment(tmp_path / "image"), "worker-cpu": Path(sys.executable).parent}

    def local(text):
        for inside, here in {
            "redis:6379": f"127.0.0.1:{redis_port}",
            ":8000": f":{api_port}",
            "0.0.0.0": "127.0.0.1",
        }.items():
            text = text.replace(inside, here)
        return text.replace("/cache", str(tmp_path))

    def variables(name):
        own = {variable: local(value) for variable, value in services[name]["environment"].items()}
        return environment(port=api_port) | own | {"PATH": f"{programs[name]}:{os.environ['PATH']}"}

    def is_healthy(name):
        check = map(local, services[name]["healthcheck"]["test"][1:])
        return subprocess.run(list(check), env=variables(name), cwd=tmp_path, capture_output=True).returncode == 0

    with Deployment(tmp_path) as deployment:
        redis = [*services["redis"]["command"], "--bind", "127.0.0.1", "--port", redis_port]
        store = deployment.spawn(redis, cwd=tmp_path)
        for name in programs:
            assert not is_healthy(name)
            deployment.spawn(services[name]["command"], variables(name), cwd=tmp_path)
            eventually(lambda: is_healthy(name))  # noqa: B023
        client = Client(f"http://127.0.0.1:{api_port}", "key")
        job = client.submit(n=2, steps=300)
        store.kill()
        store.wait()
        deployment.spawn(redis, cwd=tmp_path)
        assert len(client.pictures(job)) == 2
        assert client.get(job["urls"]["grid"]).is_success and client.get("/metrics").is_success
