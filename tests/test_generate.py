"""`denoised generate`."""

import json
import signal

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from denoised.client.picture_set import Manifest, folder_name, read_manifest
from denoised.pictures import png
from tests.commands import call
from tests.deployment import DENOISED, eventually
from tests.pictures import file_of, quarters
from tests.rigged_worker import CURSED_SEED


def generate(client, out, *flags):
    return call("generate", "--url", client.base_url, "--out", out, *flags)


def test_a_set_is_made_completed_extended_and_never_mixed(client, tmp_path):
    assert generate(client, tmp_path, "-n", 300, "--seed", 10, "--steps", 2).returncode == 0
    assert (tmp_path / "309.png").read_bytes() == client.draw(seed=309, steps=2)[0]
    lost, untouched = (tmp_path / "77.png").read_bytes(), (tmp_path / "78.png").stat().st_mtime_ns
    (tmp_path / "77.png").unlink()
    assert "3 are new" in generate(client, tmp_path, "-n", 302).stdout
    assert ((tmp_path / "77.png").read_bytes(), (tmp_path / "78.png").stat().st_mtime_ns) == (lost, untouched)
    assert sorted(int(path.stem) for path in tmp_path.glob("*.png")) == list(range(10, 312))
    assert json.loads((tmp_path / "manifest.json").read_text())["n"] == 302

    assert "steps=2, not 3" in generate(client, tmp_path, "--steps", 3).stderr
    assert "seed=10, not 11" in generate(client, tmp_path, "--seed", 11).stderr
    (tmp_path / "manifest.json").unlink()
    assert "no manifest.json" in generate(client, tmp_path).stderr


def test_a_manifest_without_a_precision_takes_that_of_a_picture_with_a_record(tmp_path):
    (tmp_path / "manifest.json").write_text(Manifest(request={}, seed=0, n=9).model_dump_json())
    for seed in range(9):
        record = {"precision": "fp16"} if seed == 4 else None
        (tmp_path / f"{seed}.png").write_bytes(png.encode(np.zeros((2, 2, 1), np.uint8), record))
    assert read_manifest(tmp_path).request == {"precision": "fp16"}


def test_a_balanced_set_goes_into_class_folders(client, tmp_path):
    assert generate(client, tmp_path, "-n", 6, "--seed", 0, "--model", "pets", "--balanced").returncode == 0
    found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png")}
    assert found == {
        "cat/0.png",
        "cat/3.png",
        "chèvre/1.png",
        "chèvre/4.png",
        "%3Cb%3Edog/2.png",
        "%3Cb%3Edog/5.png",
    }
    [labelled] = client.draw(model="pets", seed=4, label="chèvre")
    assert (png.decode(labelled) == png.decode((tmp_path / "chèvre/4.png").read_bytes())).all()


@given(st.text("./\\%2Fa \0"), st.text("./\\%2Fa \0"))
def test_a_class_name_cannot_leave_its_folder(one, other):
    assert folder_name(one) not in ("", ".", "..") and not set("/\\\0") & set(folder_name(one))
    assert (folder_name(one) == folder_name(other)) == (one == other)


def test_edits_and_errors(client, tmp_path):
    (tmp_path / "in.png").write_bytes(file_of(quarters(8)))
    generate(client, tmp_path / "out", "--image", tmp_path / "in.png", "--strength", 0, "--seed", 1)
    assert (png.decode((tmp_path / "out/1.png").read_bytes()) == png.decode(file_of(quarters(8)))).all()
    assert "sampler='heun'" in generate(client, tmp_path / "bad", "--sampler", "heun").stderr
    assert not (tmp_path / "bad").exists()


def test_it_rides_out_a_full_queue_and_a_restart_and_ctrl_c_cancels(deployment, tiny, tmp_path):
    api = deployment.start_api(max_queued_per_key=4000)
    deployment.start_worker(tiny, rig=["--trivial", "--delay", 0.005])
    command = [*DENOISED, "generate", "--url", api.client.base_url, "-n"]
    process = deployment.spawn([*command, 400, "--steps", 10, "--out", tmp_path / "set"])
    eventually(lambda: any((tmp_path / "set").glob("*.png")))
    api.kill()
    api.wait()
    client = deployment.start_api(api.port, max_queued_per_key=8000).client
    assert process.wait(60) == 0
    assert (len(list((tmp_path / "set").glob("*.png"))), client.get("/v1/jobs").json()["jobs"]) == (400, [])

    process = deployment.spawn([*command, 50_000, "--sampler", "ddpm", "--out", tmp_path / "long"])
    deployment.await_log(process, "waiting for the server")
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 130
    assert client.get("/v1/jobs").json()["jobs"] == []


def test_a_seed_that_fails_costs_no_other(deployment, tiny, tmp_path):
    deployment.start_worker(tiny, rig=["--fault", "seed"])
    result = generate(deployment.start_api().client, tmp_path / "set", "-n", 30, "--seed", 0, "--steps", 2)
    assert f"seed {CURSED_SEED} failed" in result.stderr
    assert {int(path.stem) for path in (tmp_path / "set").glob("*.png")} == set(range(30)) - {CURSED_SEED}
