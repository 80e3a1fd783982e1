import json
import os

import pytest
from hypothesis import settings

from denoised.model import checkpoints
from denoised.settings import DEFAULT_MODEL
from tests import models
from tests.deployment import Deployment

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Many processes share few cores here.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save(folder)
    return folder


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """Grey, not square, with named classes and guidance."""
    folder = tmp_path_factory.mktemp("models") / "pets"
    unet = {"sample_size": (8, 12), "in_channels": 1, "out_channels": 1, "num_class_embeds": 4}
    models.save(folder, unet, {"prediction_type": "v_prediction"})
    (folder / "denoised.json").write_text(json.dumps({"classes": ["cat", "chèvre", "<b>dog"], "guidance": 2}))
    return folder


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.redis_process = deployment.start_redis()
        yield deployment


@pytest.fixture(scope="session")
def shared(tmp_path_factory, tiny, pets):
    """One deployment of both models, for tests that break nothing."""
    with Deployment(tmp_path_factory.mktemp("shared"), default_model="tiny") as deployment:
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


@pytest.fixture(scope="session")
def real():
    return checkpoints.load(DEFAULT_MODEL)
