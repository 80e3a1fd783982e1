"""What the first release stored opens whole today, and goes on to the same bytes. Run by `make slow-checks`."""

import io
import json
import shutil
import subprocess
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import redis
import safetensors.torch
import torch

from denoised.pictures import png
from denoised.queue.private_redis import PrivateRedis
from tests.deployment import DENOISED, Client, Deployment, check_out, environment, eventually, free_port, run
from tests.pictures import file_of, linear_profile, quarters

RELEASE = "92dc414"
EDIT = {
    "files": {"image": file_of(quarters(8).quantize(), icc_profile=linear_profile("RGB "))},
    "data": {"model": "tiny", "seed": 3},
}
REQUESTS = [
    {"model": "tiny", "seed": 1},
    {"model": "tiny", "seed": 1, "sampler": "dpmpp-sde", "n": 2},
    {"model": "mine", "seed": 2, "label": "light"},
    {"model": "mine", "seed": 2, "sampler": "fitted"},
]
HALF_DRAWN = {"model": "tiny", "seed": 4, "n": 12, "sampler": "ddpm"}
TRAINING = ["--width", 8, "--batch", 8, "--seed", 1, "--precision", "fp32"]


def serve(deployment, folder, tiny, variables):
    port = free_port()
    command = [*DENOISED, "serve", "--port", port, "--data-dir", folder / "data"]
    process = deployment.spawn([*command, "--model", tiny, "--model", folder / "mine"], variables, cwd=folder)
    deployment.await_log(process, "is ready")
    return process, Client(f"http://127.0.0.1:{port}")


def stop(process):
    process.terminate()
    assert process.wait(40) == 0


def submit_all(client):
    return [*(client.submit(**request) for request in REQUESTS), client.post("/v1/edit", **EDIT).json()]


def write_pictures(folder):
    """Grey, with a profile that the release did not apply."""
    random = np.random.default_rng(0)
    for name, level in {"dark": 40, "light": 180}.items():
        (folder / name).mkdir(parents=True)
        for index in range(8):
            pixels = random.integers(level, level + 20, (8, 8), dtype=np.uint8)
            (folder / name / f"{index}.png").write_bytes(file_of(pixels, icc_profile=linear_profile("GRAY")))


@pytest.fixture(scope="module")
def stored(tmp_path_factory, tiny):
    """Made by the release's own code, with what it gave, or would have given, for each piece of work."""
    folder = tmp_path_factory.mktemp("release")
    variables = environment() | {"PYTHONPATH": str(check_out(RELEASE, folder / "code"))}

    def release(*arguments):
        subprocess.run([*DENOISED, *map(str, arguments)], env=variables, cwd=folder, check=True, capture_output=True)

    write_pictures(folder / "pictures")
    release("train", "pictures", "--out", "mine", "--steps", 100, *TRAINING)
    shutil.copytree(folder / "mine", folder / "longer")
    release("train", "pictures", "--out", "longer", "--steps", 110)
    release("calibrate", "mine", "--steps", 4, "--images", 16)
    assert json.loads((folder / "mine/calibration.json").read_text())["format"] == 1

    with Deployment(folder) as deployment:
        process, client = serve(deployment, folder, tiny, variables)
        ended = [client.ended(job) for job in [*submit_all(client), client.submit(**HALF_DRAWN)]]
        pictures = [client.pictures(job) for job in ended]
        release("generate", "--url", client.base_url, "--out", "set", "--model", "mine", "--balanced", "-n", 8)
        whole_set = {path: path.read_bytes() for path in (folder / "set").rglob("*.png")}
        for path in list(whole_set)[::2]:
            path.unlink()
        half_drawn = client.when(client.submit(**HALF_DRAWN), lambda job: job["progress"]["fraction"] > 0.75)
        stop(process)

    with Deployment(folder / "data") as deployment:  # Redis and the API alone, so that these jobs stay queued.
        store = deployment.start_redis()
        port, variables["DENOISED_REDIS_URL"] = free_port(), deployment.settings["redis_url"]
        api = deployment.spawn([*DENOISED, "api", "--port", port], variables, cwd=folder)
        client = Client(f"http://127.0.0.1:{port}")
        eventually(lambda: client.get("/healthz").is_success)
        queued = submit_all(client)
        assert client.job(half_drawn)["status"] == "queued" and 0 < len(client.job(half_drawn)["images"]) < 12
        assert deployment.redis.hexists(f"denoised:scratch:{half_drawn['id']}", "state:11")
        evaluations = float(deployment.redis.hget("denoised:counters", "evaluations"))
        stop(api)
        stop(store)
    return SimpleNamespace(
        folder=folder,
        ended=ended,
        unfinished=[*queued, half_drawn],
        pictures=pictures,
        whole_set=whole_set,
        evaluations=evaluations,
    )


@pytest.fixture(scope="module")
def today(stored, tiny, tmp_path_factory):
    """Serving the release's data folder, after calibrating one of its models again."""
    run("calibrate", stored.folder / "mine", "--steps", 4, "--images", 24).check_returncode()
    with Deployment(tmp_path_factory.mktemp("today")) as deployment:
        process, client = serve(deployment, stored.folder, tiny, environment())
        yield client
        stop(process)


def test_queued_and_half_drawn_jobs_end_with_the_releases_bytes(stored, today):
    assert [today.pictures(job) for job in stored.unfinished] == stored.pictures
    with redis.Redis.from_url(PrivateRedis(stored.folder / "data").url) as store:
        spent = float(store.hget("denoised:counters", "evaluations")) - stored.evaluations
    assert spent < 4 * 1000  # The four unfinished images went on from their saved states.


def test_ended_jobs_are_as_they_were(stored, today):
    for job, pictures in zip(stored.ended, stored.pictures, strict=False):
        assert today.job(job).items() >= job.items()
        assert today.pictures(job) == pictures


def test_the_releases_jobs_count_against_the_quotas_until_they_are_deleted(stored, today):
    job = stored.ended[0]
    before = today.metric("stored_bytes")
    assert zipfile.ZipFile(io.BytesIO(today.get(job["urls"]["zip"]).content)).testzip() is None
    assert today.delete(job["urls"]["job"]).status_code == 204
    assert before - today.metric("stored_bytes") > len(stored.pictures[0][0])
    with redis.Redis.from_url(PrivateRedis(stored.folder / "data").url) as store:
        assert not store.keys(f"*{job['id']}*") and not store.keys("*/local") and not store.keys("denoised:images:*")
    assert today.metric("queued_evaluations") == 0


def test_a_pngs_record_draws_it_again(stored, today):
    *drawn, [edited], _ = stored.pictures
    for picture in (pictures[-1] for pictures in drawn):
        assert today.draw(**png.provenance(picture)["request"]) == [picture]
    again = today.post("/v1/edit", files=EDIT["files"], data=png.provenance(edited)["request"])
    assert today.pictures(again.json()) == [edited]


def test_a_pinned_fingerprint_keeps_the_releases_defaults(stored, today):
    assert today.draw(**REQUESTS[0], fingerprint=stored.ended[0]["request"]["fingerprint"]) == stored.pictures[0]
    assert [card["name"] for card in today.get("/v1/models").json()["models"]] == ["tiny", "mine"]


def test_the_calibrations_table_is_still_offered(stored, today):
    _, mine = today.get("/v1/models").json()["models"]
    [picture] = today.draw(**REQUESTS[3], steps=4, table=mine["tables"][-1]["id"])
    assert np.array_equal(png.decode(picture), png.decode(stored.pictures[3][0]))


def test_a_half_made_set_is_completed(stored, today):
    result = run("generate", "--url", today.base_url, "--out", stored.folder / "set", "-n", 8)
    assert "4 are new" in result.stdout, result.stderr
    assert {path: path.read_bytes() for path in (stored.folder / "set").rglob("*.png")} == stored.whole_set


def test_nothing_is_migrated_while_a_worker_of_the_release_runs(stored, tiny, tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.start_redis()
        variables = environment(**deployment.settings) | {"PYTHONPATH": str(stored.folder / "code")}
        old = deployment.spawn([*DENOISED, "worker", "--model", tiny], variables, cwd=tmp_path)
        deployment.await_log(old, "is serving")
        client = deployment.start_api().client
        assert "earlier version are still running" in client.post("/v1/generate").text
        stop(old)
        deployment.start_worker(tiny)
        eventually(lambda: client.get("/readyz").is_success)
        assert client.draw()


def test_a_training_run_goes_on_to_the_releases_weights(stored, tmp_path):
    folder = shutil.copytree(stored.folder / "mine", tmp_path / "mine")
    result = run("train", stored.folder / "pictures", "--out", folder, "--steps", 110)
    assert "resuming at step 100" in result.stderr
    ours, theirs = (
        safetensors.torch.load_file(each / "training/state.safetensors") for each in (folder, stored.folder / "longer")
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
