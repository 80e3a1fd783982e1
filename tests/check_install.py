"""Installed outside the checkout, the package serves the default model. Run by `make slow-checks`."""

import shutil
import subprocess
import sys

import pytest

from tests.deployment import ROOT, Client, Deployment, environment, free_port


def wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One environment for both ways to install, since torch's CUDA build takes minutes."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_a_fresh_install_serves(source, home, tmp_path):
    pip, port = [home / "bin/pip", "--quiet"], free_port()
    subprocess.run([*pip, "uninstall", "--yes", "denoised"], check=True)
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", source(tmp_path)], check=True)
    for name in ("app", "model", "worker", "jobs"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stray module was imported')")
    with Deployment(tmp_path) as deployment:
        command = [home / "bin/denoised", "serve", "--port", port, "--data-dir", "data"]
        process = deployment.spawn(command, environment(), cwd=tmp_path)
        deployment.await_log(process, "is ready")
        client = Client(f"http://127.0.0.1:{port}")
        job = client.submit()
        assert job["request"]["sampler"] == "fitted" and len(client.pictures(job)) == 1
        assert "playground/main.js" in client.get("/").text and client.get("/playground/main.js").is_success
        process.terminate()
        assert process.wait(30) == 0
