"""Checkpoints as people really have them."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler

import denoised
from denoised.errors import UserError
from denoised.model import checkpoints
from denoised.settings import parse_model
from tests import models
from tests.deployment import run

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SCHEDULE = "scheduler/scheduler_config.json"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def fingerprint(folder):
    return checkpoints.load(str(folder)).fingerprint


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    safetensors.torch.save_file(change(tensors), folder / WEIGHTS)


def test_flat_with_old_names_in_a_pickle_is_the_same_model(folder, tiny):
    old = {}
    for name, tensor in safetensors.torch.load((folder / WEIGHTS).read_bytes()).items():
        for new, was in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            name = name.replace(new, was)
        old[name] = tensor
    torch.save(old, folder / "diffusion_pytorch_model.bin")
    (folder / "config.json").write_text((folder / "unet/config.json").read_text(), encoding="utf-8-sig")
    shutil.move(folder / SCHEDULE, folder)
    shutil.rmtree(folder / "unet")
    assert fingerprint(folder) == fingerprint(tiny)


def test_half_precision_weights(folder, tiny):
    rewrite(folder, lambda tensors: {name: tensor.half() for name, tensor in tensors.items()})
    (folder / WEIGHTS).rename(folder / "unet/diffusion_pytorch_model.fp16.safetensors")
    half, full = (checkpoints.load(str(path)).unet.conv_in.weight for path in (folder, tiny))
    assert torch.equal(half, full.half().float())


@pytest.mark.parametrize("solver", [DPMSolverMultistepScheduler, UniPCMultistepScheduler])
def test_a_pipeline_saved_with_another_solver_keeps_its_schedule(folder, solver):
    solver(beta_schedule="scaled_linear").save_pretrained(folder / "scheduler")
    assert checkpoints.load(str(folder)).schedule.beta_schedule == "scaled_linear"


def test_a_training_checkpoint_gives_its_average_and_the_parents_schedule(folder, tmp_path, caplog):
    averaged = tmp_path / "averaged"
    models.save(averaged, seed=1)
    shutil.copytree(folder / "unet", folder / "checkpoint-500/unet")
    shutil.copytree(averaged / "unet", folder / "checkpoint-500/unet_ema")
    edit(folder / "checkpoint-500/unet_ema/config.json", decay=0.9999, optimization_step=500, power=0.75)
    with caplog.at_level("INFO"):
        assert fingerprint(folder / "checkpoint-500") == fingerprint(averaged)
    assert "unet_ema" in caplog.text
    (folder / SCHEDULE).unlink()
    with pytest.raises(UserError, match=r"no scheduler_config\.json"):
        fingerprint(folder / "checkpoint-500")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D", "DownBlock2D"]}, "SkipDownBlock2D"),
        ("unet/config.json", {"act_fn": "gelu"}, "act_fn='gelu'"),
        ("unet/config.json", {"novelty": 1}, "novelty=1: not implemented"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ("unet/config.json", {"layers_per_block": 2}, "lacks down_blocks.0.resnets.1"),
        ("unet/config.json", {"add_attention": False}, "has extra mid_block.attentions"),
        ("unet/config.json", {"time_embedding_dim": 8}, "wrongly shaped"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latent"),
        (SCHEDULE, {"thresholding": True}, "thresholding"),
        (SCHEDULE, {"beta_schedule": "sigmoid"}, "sigmoid"),
        (SCHEDULE, {"variance_type": "learned_range"}, "out_channels=3"),
        (SCHEDULE, {"_class_name": "ScoreSdeVeScheduler"}, "ScoreSdeVeScheduler"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, file, changes, words):
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=words):
        fingerprint(folder)


@pytest.mark.parametrize("part", ["unet", "checkpoint-5", "checkpoint-5/unet"])
@pytest.mark.parametrize("sign", ["index", "folder"])
def test_the_unet_of_a_latent_pipeline_is_not_served_as_pixels(folder, tiny, part, sign):
    shutil.copytree(folder / "unet", folder / "checkpoint-5/unet")
    assert fingerprint(folder / part) == fingerprint(tiny)
    if sign == "index":
        edit(folder / "model_index.json", vqvae=["diffusers", "VQModel"])
    else:
        (folder / "model_index.json").unlink()
        shutil.copytree(folder / "unet", folder / "vqvae")
    with pytest.raises(UserError, match=r"latent .* \(it has vqvae\)"):
        fingerprint(folder / part)


def test_a_default_sampler_that_does_not_exist_is_refused(folder):
    (folder / "denoised.json").write_text('{"sampler": "euler"}')
    with pytest.raises(UserError, match="sampler='euler' must be one of ddpm"):
        denoised.load(folder)


def test_a_pickle_runs_no_code(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"weight": Payload()}, folder / "unet/diffusion_pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        fingerprint(folder)
    assert not (tmp_path / "ran").exists()


def test_the_fingerprint_follows_weights_and_schedule(folder, tiny, tmp_path):
    checkpoints.save(checkpoints.load(str(tiny)), tmp_path / "again")
    assert fingerprint(tmp_path / "again") == fingerprint(tiny)
    edit(folder / SCHEDULE, beta_end=0.021)
    rewrite(tmp_path / "again", lambda tensors: tensors | {"conv_in.bias": tensors["conv_in.bias"] + 1e-6})
    assert len({fingerprint(path) for path in (tiny, folder, tmp_path / "again")}) == 3


def test_model_names(tiny, monkeypatch):
    monkeypatch.chdir(tiny)
    names = [parse_model(spec).name for spec in ("owner/net@refs/pr/1", "mine=owner/net", f"{tiny}/", ".")]
    assert names == ["net", "mine", "tiny", "tiny"]


def private_hub(folder, fetched):
    """A stand-in for the Hub with one private repository, which also holds a training checkpoint."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    files["checkpoint-500/optimizer.bin"] = b"large"

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            listing = [{"type": "file", "path": path, "size": len(body), "oid": "0"} for path, body in files.items()]
            summary = {"id": "me/private", "sha": "a" * 40, "siblings": [{"rfilename": path} for path in files]}
            body = files[name] if name else json.dumps(listing if "/tree/" in self.path else summary).encode()
            allowed = self.headers["Authorization"] == "Bearer secret"
            body = body if allowed else b"{}"
            self.send_response(200 if allowed else 401)
            for header, value in {
                "X-Repo-Commit": "a" * 40,
                "ETag": abs(hash(body)),
                "Content-Length": len(body),
            }.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command == "GET":
                fetched.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.processes
def test_a_private_repository_is_fetched_sparingly_and_once(tiny, tmp_path, monkeypatch):
    def calibrate():
        return run("calibrate", "me/private", "--steps", 2, "--images", 16, cache_dir=tmp_path / "cache")

    fetched = []
    with private_hub(tiny, fetched) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        assert "set HF_TOKEN" in calibrate().stderr
        monkeypatch.setenv("HF_TOKEN", "secret")
        assert (first := calibrate()).returncode == 0, first.stderr
        hub.shutdown()
    assert set(filter(None, fetched)) == {"model_index.json", SCHEDULE, "unet/config.json", WEIGHTS}
    assert calibrate().returncode == 0
    assert len(list((tmp_path / "cache/calibrations").iterdir())) == 1
