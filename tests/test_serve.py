"""`denoised serve` as a whole."""

import signal
import socket
from contextlib import suppress

import psutil
import pytest

from tests.deployment import DENOISED, Client, Deployment, environment, eventually, free_port, run

pytestmark = pytest.mark.processes


@pytest.fixture
def serve(tmp_path, tiny):
    port = free_port()
    data_dir = tmp_path / ("a long name with spaces " * 4)

    def start(name="mine"):
        command = [*DENOISED, "serve", "--model", f"{name}={tiny}", "--port", port, "--data-dir", data_dir]
        process = deployment.spawn(command, environment(lease_seconds=2))
        deployment.await_log(process, f"denoised is ready at http://127.0.0.1:{port}")
        process.client, process.data_dir = Client(f"http://127.0.0.1:{port}"), data_dir
        return process

    with Deployment(tmp_path) as deployment:
        yield start


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_children_are_restarted_and_ctrl_c_leaves_none(serve):
    process = serve()
    [picture] = process.client.draw(seed=1)
    first = children(process)
    assert len(first) == 4  # Redis, the API, the worker and its encoder.
    for child in first:
        child.kill()
    eventually(lambda: len(children(process)) >= 3 and not set(children(process)) & set(first))
    job = eventually(
        lambda: (response := process.client.post("/v1/generate", json={"seed": 1})).is_success and response
    )
    assert process.client.pictures(job.json()) == [picture]
    last = children(process)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 0
    eventually(lambda: not any(map(is_alive, last)))  # The encoder ends just after its worker.


def test_after_sigkill_it_starts_again_and_finishes_its_jobs(serve):
    process = serve()
    second = run("serve", "--port", free_port(), "--data-dir", process.data_dir)
    assert (second.returncode, "is in use" in second.stderr) == (2, True)
    job = process.client.running(process.client.submit(n=8, sampler="ddpm", steps=500))
    orphans = children(process)
    process.kill()
    assert len(serve().client.pictures(job)) == 8
    assert not any(map(is_alive, orphans))


def test_a_model_served_before_takes_no_more_jobs(serve):
    first = serve()
    first.terminate()
    first.wait()
    response = serve("other").client.post("/v1/generate", json={"model": "mine"})
    assert "choose from 'other'" in response.json()["detail"]


def assert_one_line(result, words):
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and words in result.stderr, result.stderr


def test_what_stops_it_from_starting_gets_one_line(tmp_path, monkeypatch):
    arguments = ["serve", "--data-dir", tmp_path / "data", "--model", tmp_path, "--port"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert_one_line(run(*arguments, busy.getsockname()[1]), "choose another with --port")
    assert_one_line(run(*arguments, 0), "holds no diffusion_pytorch_model")
    assert_one_line(run(*arguments, 0, device="cuda:99"), "DENOISED_DEVICE=cpu")
    assert_one_line(run(*arguments, 0, precision="int4"), "'auto', 'fp32'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_one_line(run(*arguments, 0), "redis-server is not on the PATH")
