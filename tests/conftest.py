"""Shared fixtures, and the markers that divide `make quick` from `make test`.

Nothing here imports torch at the top: it reads OMP_NUM_THREADS once, when it is first imported.
"""

import gc
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from denoised.settings import DEFAULT_MODEL
from tests.forking import ForkingDeployment
from tests.servers import CannotMount, small_disk

os.environ["OMP_NUM_THREADS"] = "1"  # Many processes share few cores here, and idle threads would spin.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

FIXTURES_WITH_PROCESSES = {"shared", "deployment", "shared_service"}
PROGRAMS = ("python", "redis-server", "valkey-server", "docker-compose", "weed", "node")  # Playwright runs on node.
# A parallel run ends soonest if these begin first. The others follow in alphabetical order.
LONGEST_FILES = ["faults", "training", "stores", "pinning", "on_gpu", "api", "load", "serve", "rq_tools"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and diffusers make many objects that last, which the collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if FIXTURES_WITH_PROCESSES & set(item.fixturenames) or item.path.name.startswith("check_"):
            item.add_marker("processes")
        if "trained" in item.fixturenames:
            item.add_marker("lengthy")
    places = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a test that starts a process without the marker, or `make quick` would come to need Redis unnoticed."""
    start = subprocess.Popen.__init__

    def start_unless_ours(process, args, *others, **options):
        if isinstance(args, list | tuple) and Path(args[0]).name.startswith(PROGRAMS):
            pytest.fail(f"this test starts {args[0]}, so it needs @pytest.mark.processes")
        start(process, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("processes"):
            patch.setattr(subprocess.Popen, "__init__", start_unless_ours)
        return (yield)


@pytest.fixture
def steps_a_minute(monkeypatch, tmp_path):
    """Time passes only as the tuner reads it, so that a slow machine gets as far as a fast one."""

    def set_clock(steps):
        monkeypatch.setattr("denoised.model.calibration.tuning.monotonic", itertools.count(step=60 / steps).__next__)

    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path / "cache"))
    return set_clock


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests import models

    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save(folder)
    return folder


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """Grey, not square, with named classes and guidance."""
    from tests import models

    folder = tmp_path_factory.mktemp("models") / "pets"
    unet = {"sample_size": (8, 12), "in_channels": 1, "out_channels": 1, "num_class_embeds": 4}
    models.save(folder, unet, {"prediction_type": "v_prediction"})
    (folder / "denoised.json").write_text(json.dumps({"classes": ["cat", "chèvre", "<b>dog"], "guidance": 2}))
    return folder


@pytest.fixture(scope="session")
def latent(tmp_path_factory):
    from tests import models

    folder = tmp_path_factory.mktemp("models") / "latent"
    models.save_latent(folder)
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from tests import text_models

    folder = tmp_path_factory.mktemp("models") / "text"
    text_models.save(folder)
    return folder


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """512×512, for a worker with a trivial network."""
    from tests import models

    folder = tmp_path_factory.mktemp("models") / "large"
    models.save(folder, {"sample_size": 512})
    return folder


@pytest.fixture
def disk(tmp_path):
    """A folder on a disk of 100 MiB."""
    try:
        with small_disk(tmp_path / "disk", 100) as folder:
            yield folder
    except CannotMount as error:
        pytest.skip(f"a small disk cannot be mounted: {error}")


@pytest.fixture
def deployment(tmp_path, request):
    with ForkingDeployment(tmp_path) as deployment:
        deployment.forks = not request.path.name.startswith("check_")  # A fork has one thread, whatever it is told.
        deployment.redis_process = deployment.start_redis()
        yield deployment


@pytest.fixture(scope="session")
def shared(tmp_path_factory, tiny, pets):
    """One deployment of both models, for tests that break nothing."""
    with ForkingDeployment(tmp_path_factory.mktemp("shared"), default_model="tiny", device="cpu") as deployment:
        deployment.start_redis()
        worker = deployment.start_worker(tiny, pets, wait=False)
        deployment.api = deployment.start_api()
        deployment.await_log(worker, "is serving")
        yield deployment


@pytest.fixture
def client(shared):
    yield shared.api.client
    for job in shared.api.client.get("/v1/jobs", params={"limit": 200}).json()["jobs"]:
        if not job["finished_at"]:
            shared.api.client.delete(f"/v1/jobs/{job['id']}")


@pytest.fixture(scope="module")
def two_threads():
    """In this process and in those that it starts. A compiled network then runs in lanes."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        torch.set_num_threads(2)
        yield
        torch.set_num_threads(1)


@pytest.fixture(scope="module")
def real(two_threads):
    from denoised.model import checkpoints

    return checkpoints.load(DEFAULT_MODEL)
