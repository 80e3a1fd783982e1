"""Checkpoints as people really have them."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import huggingface_hub
import pytest
import safetensors.torch
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
from huggingface_hub import HfApi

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


SOLVERS = [
    "DPMSolverMultistep",
    "DPMSolverSinglestep",
    "UniPCMultistep",
    "DEISMultistep",
    "SASolver",
    "RePaint",
    "PNDM",
]
SOLVERS += [f"{name}Discrete" for name in ("Euler", "EulerAncestral", "Heun", "KDPM2", "KDPM2Ancestral")]


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_pipeline_saved_with_another_solver_keeps_its_schedule(folder, solver):
    scheduler = getattr(diffusers, f"{solver}Scheduler")(beta_schedule="scaled_linear")
    for saved in (scheduler, diffusers.DDPMScheduler.from_config(scheduler.config)):
        saved.save_pretrained(folder / "scheduler")
        assert checkpoints.load(str(folder)).schedule.betas == pytest.approx(saved.betas.numpy(), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"safe_serialization": False}])
def test_sharded_weights(folder, tiny, options):
    unet = UNet2DModel.from_pretrained(folder / "unet")
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet", max_shard_size="50KB", **options)
    assert fingerprint(folder) == fingerprint(tiny)
    next((folder / "unet").glob("*00002-of-*")).unlink()
    with pytest.raises(UserError, match=r"00002-of-.* lists, is missing"):
        fingerprint(folder)


def test_a_pixel_space_audio_pipeline_draws_its_spectrograms(folder, tiny):
    edit(folder / "model_index.json", mel=["audio_diffusion", "Mel"], vqvae=[None, None])
    assert fingerprint(folder) == fingerprint(tiny)


def test_ncsnpp_with_its_frequencies_under_both_names(tmp_path):
    models.save_ncsnpp(tmp_path / "published")
    before = fingerprint(tmp_path / "published")
    rewrite(tmp_path / "published", lambda tensors: tensors | {"time_proj.W": tensors["time_proj.weight"].clone()})
    checkpoints.save(checkpoints.load(str(tmp_path / "published")), tmp_path / "saved")  # As the compiler does.
    assert fingerprint(tmp_path / "saved") == before


def test_a_training_checkpoint_gives_its_average_and_the_parents_schedule(folder, tmp_path, caplog):
    averaged = tmp_path / "averaged"
    models.save(averaged, seed=1)
    shutil.copytree(folder / "unet", folder / "checkpoint-500/unet")
    unet = UNet2DModel.from_pretrained(averaged / "unet")
    average = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    average.save_pretrained(folder / "checkpoint-500/unet_ema")
    assert fingerprint(folder / "checkpoint-500/unet_ema") == fingerprint(averaged)
    with caplog.at_level("INFO"):
        assert fingerprint(folder / "checkpoint-500") == fingerprint(averaged)
    assert "unet_ema" in caplog.text
    (folder / SCHEDULE).unlink()
    with pytest.raises(UserError, match=r"no scheduler_config\.json"):
        fingerprint(folder / "checkpoint-500")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D", "DownBlock2D"]}, "only all together"),
        ("unet/config.json", {"act_fn": "gelu"}, "act_fn='gelu'"),
        ("unet/config.json", {"novelty": 1}, "novelty=1: not implemented"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ("unet/config.json", {"layers_per_block": 2}, "lacks down_blocks.0.resnets.1"),
        ("unet/config.json", {"add_attention": False}, "has extra mid_block.attentions"),
        ("unet/config.json", {"time_embedding_dim": 8}, "wrongly shaped"),
        (SCHEDULE, {"beta_schedule": "laplace"}, "laplace"),
        (SCHEDULE, {"variance_type": "learned_range"}, "out_channels=3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, file, changes, words):
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=words):
        fingerprint(folder)


def test_a_default_sampler_that_does_not_exist_is_refused(folder):
    (folder / "denoised.json").write_text('{"sampler": "heun"}')
    with pytest.raises(UserError, match="sampler='heun' must be one of ddpm"):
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


@pytest.fixture
def from_hub(folder, tmp_path, monkeypatch):
    """Loads the folder as it then stands from a stand-in Hub, and notes the files that were fetched."""

    def load():
        with private_hub(folder, load.fetched) as hub:
            threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
            api = HfApi(endpoint=f"http://127.0.0.1:{hub.server_port}", token="secret")
            for name in ("list_repo_files", "snapshot_download"):
                monkeypatch.setattr(huggingface_hub, name, getattr(api, name))
            try:
                return checkpoints.load("me/private")
            finally:
                hub.shutdown()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path / "cache"))
    load.fetched = []
    return load


def scheduler_config(name, **settings):
    return json.loads(getattr(diffusers, f"{name}Scheduler")(**settings).to_json_string())


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (SCHEDULE, scheduler_config("CMStochasticIterative"), "it is a consistency model"),
        (SCHEDULE, scheduler_config("LCM"), "it is a consistency model"),
        (SCHEDULE, scheduler_config("EDMEuler"), "it is an EDM model"),
        (SCHEDULE, scheduler_config("FlowMatchEulerDiscrete"), "it is a flow-matching model"),
        (SCHEDULE, scheduler_config("UniPCMultistep", use_flow_sigmas=True), "it is a flow-matching model"),
        (SCHEDULE, {"thresholding": True}, "asks for dynamic thresholding"),
        ("unet/config.json", {"sample_size": None}, "does not say what size it draws"),
        ("model_index.json", {"transformer": ["diffusers", "FluxTransformer2DModel"]}, "a transformer, Flux"),
        ("model_index.json", {"tokenizer": ["transformers", "CLIPTokenizer"]}, "takes a text prompt and draws pixels"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(folder, from_hub, file, changes, words):
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=f"cannot load me/private: .*{words}"):
        from_hub()
    assert file in from_hub.fetched and WEIGHTS not in from_hub.fetched


def test_shards_and_an_autoencoder_are_fetched_and_no_other_variant(folder, from_hub):
    shutil.rmtree(folder)
    made = models.save_latent(folder)
    made.save_pretrained(folder, variant="fp16")
    (folder / WEIGHTS).unlink()
    made.unet.save_pretrained(folder / "unet", max_shard_size="50KB")
    assert from_hub().fingerprint == fingerprint(folder)
    assert not [name for name in from_hub.fetched if "fp16" in name]
