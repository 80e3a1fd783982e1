"""A job depends on what decides its pixels, and on nothing else."""

import json
import os
import shutil
import subprocess

import pytest

from denoised.model import checkpoints
from denoised.model.sampling import fitted
from denoised.pictures import png
from tests.commands import call
from tests.deployment import DENOISED, environment, eventually

SLOW = ["--delay", 0.05]


@pytest.fixture
def folder(pets, tmp_path):
    return shutil.copytree(pets, tmp_path / "pets")


@pytest.fixture
def api(deployment):
    deployment.settings["lease_seconds"] = 2  # Nothing is swept until Redis has been up for one lease.
    return deployment.start_api().client


def calibrate(folder, images):
    call("calibrate", folder, "--steps", 3, "--images", images).check_returncode()


def stop(worker):
    worker.terminate()
    assert worker.wait(10) == 0


def card_when(api, condition):
    return eventually(lambda: [card for card in api.get("/v1/models").json()["models"] if condition(card)])[0]


def test_calibrating_and_renaming_change_no_job_or_record(deployment, api, folder):
    calibrate(folder, 16)
    first = deployment.start_worker(folder)
    requests = [{"seed": 1, "label": "cat", "sampler": sampler, "steps": 3} for sampler in ("ddpm", "fitted")]
    drawn = [api.draw(**request) for request in requests]
    old = card_when(api, lambda card: card["workers"])
    stop(first)
    queued = [api.submit(**request) for request in requests]
    calibrate(folder, 24)
    (folder / "denoised.json").write_text(json.dumps({"classes": ["chèvre", "cat", "dog"], "guidance": 2}))

    deployment.start_worker(folder)
    assert [api.pictures(job) for job in queued] == drawn
    new = card_when(api, lambda card: card["classes"][0] == "chèvre")
    assert (new["fingerprint"], new["tables"][1:]) == (old["fingerprint"], old["tables"])
    record = png.provenance(drawn[1][0])["request"]
    assert api.draw(**record) == drawn[1]
    changed = api.submit(**record | {"label": "dog", "sampler": "ddpm"})["request"]
    assert (changed["label_pin"], "table" in changed) == ("2:dog", False)
    assert api.submit(sampler="fitted")["request"]["table"] == new["tables"][0]["id"] != record["table"]
    assert api.post("/v1/generate", json=record | {"table": "other"}).status_code == 409


def test_a_job_waits_for_a_worker_with_its_table_and_holds_up_no_other(deployment, api, pets, folder):
    deployment.settings["replaced_model_seconds"] = 3
    calibrate(folder, 16)
    newer = deployment.start_worker(folder, rig=["--delay", 0.5])
    deployment.start_worker(pets)  # It starts later, but has no calibration.
    card_when(api, lambda card: card["tables"] and card["workers"] == 2)
    fitted = [api.submit(sampler="fitted", n=64) for _ in range(2)]
    assert len(api.draw(n=2)) == 2 and api.job(fitted[1])["status"] == "queued"
    stop(newer)
    assert all("has the table" in api.ended(job)["error"] for job in fitted)


@pytest.mark.processes
def test_calibrating_a_read_only_model_replaces_the_calibration_in_it(folder, tmp_path, monkeypatch):
    calibrate(folder, 16)
    folder.chmod(0o555)
    without_privileges = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*without_privileges, *DENOISED, "calibrate", folder, "--steps=2", "--images=16"]
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run(command, env=environment(), check=True, capture_output=True)
    assert len(list((tmp_path / "cache/calibrations").iterdir())) == 1
    assert [list(each.fits) for each in fitted.history(checkpoints.load(str(folder)))] == [[2, 3], [3]]


def test_a_job_never_mixes_precisions(deployment, api, tiny):
    deployment.settings["replaced_model_seconds"] = 8
    first = deployment.start_worker(tiny, rig=[*SLOW, "--batch", 2], precision="fp32")
    part_drawn = api.when(api.submit(n=64, steps=5), lambda job: job["images"])
    begun = api.when(api.submit(seed=5, sampler="ddpm", steps=60), lambda job: job["progress"]["done"] > 10)
    stop(first)
    assert api.job(begun)["status"] == api.job(part_drawn)["status"] == "queued"

    deployment.start_worker(tiny, precision="bf16")
    assert api.pictures(begun) == api.draw(**begun["request"])  # It had no picture yet, so it started again.
    assert png.provenance(api.pictures(begun)[0])["precision"] == "bf16"
    assert "DENOISED_PRECISION=fp32" in api.post("/v1/generate", json={"precision": "fp32"}).json()["detail"]
    waiting = api.job(part_drawn)
    assert (waiting["waiting_for"], waiting["eta_seconds"]) == ("a worker with DENOISED_PRECISION=fp32", None)
    failed = api.ended(part_drawn)
    assert failed["error"] == f"it waited too long for {waiting['waiting_for']}"
    assert {png.provenance(api.get(image["url"]).content)["precision"] for image in failed["images"]} == {"fp32"}


def test_a_set_keeps_its_precision_among_workers_of_two(deployment, api, tiny, tmp_path):
    def generate(n):
        return call("generate", "--url", api.base_url, "--out", tmp_path / "set", "--steps", 2, "-n", n)

    first = deployment.start_worker(tiny, precision="fp32")
    generate(4).check_returncode()
    deployment.start_worker(tiny, precision="bf16")
    card_when(api, lambda card: len(card["precisions"]) == 2)
    generate(300).check_returncode()
    records = [png.provenance(path.read_bytes()) for path in (tmp_path / "set").glob("*.png")]
    assert [record["precision"] for record in records] == ["fp32"] * 300
    [again] = api.draw(**records[0]["request"], precision=records[0]["precision"])
    assert again == (tmp_path / f"set/{records[0]['request']['seed']}.png").read_bytes()
    stop(first)
    card_when(api, lambda card: card["precisions"] == ["bf16"])
    assert "DENOISED_PRECISION=fp32" in generate(301).stderr
