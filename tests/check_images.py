"""The images build, and compose's services draw a picture from them. Run by `make slow-checks`."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.compose import Stack, descendants
from tests.deployment import ROOT, Client, Deployment, eventually, free_port
from tests.pictures import pixels
from tests.servers import WEBHOOK_SECRET, Receiver

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="building without a Docker engine needs root")


@contextmanager
def package_index(folder):
    """A listing of folders, one for each package, is an index that pip can read."""
    port = free_port()
    with Deployment(folder) as deployment:
        server = deployment.spawn([sys.executable, "-um", "http.server", "--bind", "127.0.0.1", port], cwd=folder)
        deployment.await_log(server, "Serving HTTP")
        yield f"http://127.0.0.1:{port}"


def make_images(torch_index):
    command = ["make", "images", "BUILDER=buildah", f"TORCH_INDEX_URL={torch_index}"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module")
def torch_wheel(tmp_path_factory):
    """The build of torch that pip chooses on this host."""
    folder = tmp_path_factory.mktemp("index") / "torch"
    download = ["download", "--quiet", "--no-deps", "--constraint", ROOT / "constraints.txt", "--dest", folder, "torch"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def images(torch_wheel):
    with package_index(torch_wheel.parents[1]) as index:
        build = make_images(index)
    assert build.returncode == 0, build.stdout


@pytest.fixture
def stack(images, tmp_path):
    with (
        Receiver() as receiver,
        Stack(
            tmp_path,
            DENOISED_API_KEYS="key",
            DENOISED_WEBHOOK_HOSTS=receiver.host,
            DENOISED_WEBHOOK_SECRET=WEBHOOK_SECRET,
        ) as stack,
    ):
        stack.receiver = receiver
        yield stack


def start_healthy(stack, name):
    assert not stack.is_healthy(name)
    process = stack.start(name)
    eventually(lambda: process.poll() is not None or stack.is_healthy(name), seconds=900, pause=3)
    assert process.poll() is None, process.log.read_text()
    return process


def user_of(process):
    [program] = [child for child in descendants(process) if child.name() == "denoised"]
    return program.uids().effective


def test_the_services_draw_on_the_compiled_network_and_survive_redis(stack):
    redis, api, worker = (start_healthy(stack, name) for name in ("redis", "api", "worker-cpu"))
    assert re.search(r"ddpm-cifar10-32 on cpu: compiled ", worker.log.read_text()), worker.log.read_text()
    assert user_of(api) == user_of(worker) == 1000
    assert list(stack.volume("cache").glob("huggingface/**/*.safetensors"))
    assert list(stack.volume("cache").glob("denoised/compiled/*.so"))

    client = Client(f"http://127.0.0.1:{stack.api_port}", "key")
    picture = pixels(client.draw(seed=7)[0])
    assert picture.shape == (32, 32, 3)
    # Neighbouring pixels differ by about 1.1 deviations in noise, and by 0.3 or so in a photograph.
    assert abs(picture[:, 1:] - picture[:, :-1]).mean() < 0.6 * picture.std()

    assert list(stack.volume("results").glob("*-*-*"))

    stack.start("webhooks")
    job = client.submit(n=2, sampler="ddpm", steps=200, webhook=stack.receiver.url())
    assert client.running(job)["status"] == "running"
    redis.kill()
    redis.wait()
    start_healthy(stack, "redis")
    assert len(client.pictures(job)) == 2
    eventually(lambda: stack.receiver.about(job), seconds=180)
    for path in (job["urls"]["grid"], "/metrics", "/playground/main.js"):
        assert client.get(path).is_success, path


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
def test_without_a_gpu_the_doctor_and_the_gpu_worker_say_so_in_one_line(stack):
    start_healthy(stack, "redis")
    check = stack.run("doctor")
    [fault] = [line for line in check.stdout.splitlines() if line.startswith("FAIL")]
    assert check.returncode == 1 and "DENOISED_DEVICE=cuda, but" in fault
    assert stack.run("worker-cpu", "denoised", "doctor", "--no-model").returncode == 0

    result = stack.run("worker")
    assert result.returncode == 2
    lines = [line for line in result.stderr.splitlines() if not line.endswith(" status 2")]  # buildah adds those.
    assert len(lines) == 1 and lines[0].startswith("denoised: DENOISED_DEVICE=cuda, but"), result.stderr


def test_the_api_has_no_torch_and_the_worker_has_that_of_the_index(stack, torch_wheel):
    assert "No module named 'torch'" in stack.run("api", "python", "-c", "import torch").stderr
    version = torch_wheel.name.split("-")[1]
    assert f"Version: {version}\n" in stack.run("worker-cpu", "pip", "show", "torch").stdout
    assert stack.run("worker-cpu", "pip", "check").returncode == 0


def test_an_index_that_lacks_torch_fails_the_build(images, tmp_path):
    with package_index(tmp_path) as index:
        build = make_images(index)
    assert build.returncode != 0
    assert re.search(r"No matching distribution found for torch|Cannot install torch", build.stdout), build.stdout
