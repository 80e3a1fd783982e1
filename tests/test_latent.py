"""Unconditional latent models, beside diffusers' `LDMPipeline`."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, LDMPipeline

import denoised
from denoised.errors import UserError
from denoised.model import checkpoints
from denoised.model.networks.cpu_form import cpu_form
from denoised.model.networks.fusion import fused
from denoised.model.networks.kernels import Kernels
from denoised.model.pipeline import Pipeline
from denoised.pictures import png
from tests import models
from tests.commands import call
from tests.pictures import file_of, pixels

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
MASK = np.tile(np.arange(16) < 5, (16, 1))  # Its edge runs through a latent cell.

AUTOENCODERS = {
    "vq": {},
    "vq with a narrow codebook": {"latent_channels": 5, "vq_embed_dim": 3, "scaling_factor": 0.5},
    "kl": {"kind": AutoencoderKL, "latent_channels": 3, "layers_per_block": 2},
    "with attention": {
        "down_block_types": ("DownEncoderBlock2D", "AttnDownEncoderBlock2D"),
        "up_block_types": ("AttnUpDecoderBlock2D", "UpDecoderBlock2D"),
        "mid_block_add_attention": False,
    },
}


@pytest.fixture(scope="module")
def model(latent):
    return denoised.load(latent, device="cpu", precision="fp32")


@pytest.mark.parametrize("settings", AUTOENCODERS.values(), ids=AUTOENCODERS)
@torch.no_grad()
def test_every_form_of_the_autoencoder_is_diffusers(tmp_path, settings):
    oracle, ours = models.save_latent(tmp_path, **settings).vqvae, checkpoints.load(str(tmp_path)).autoencoder
    scale, pictures, states = oracle.config.scaling_factor, torch.randn(2, 3, 12, 20), torch.randn(2, 3, 6, 10)
    encoded = oracle.encode(pictures)
    expected = encoded.latent_dist.mode() if isinstance(oracle, AutoencoderKL) else encoded.latents
    faster = partial(fused, dtype=torch.float32), partial(cpu_form, dtype=torch.float32, kernels=Kernels())
    for form in (lambda network: network, *faster):
        torch.testing.assert_close(ours.states_of(form(ours.encoder)(pictures)), expected * scale, atol=1e-4, rtol=1e-4)
        decoded = form(ours.decoder)(ours.decoder_input(states))
        torch.testing.assert_close(decoded, oracle.decode(states / scale).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [AUTOENCODERS["vq"], AUTOENCODERS["kl"]], ids=["vq", "kl"])
def test_the_picture_is_the_pipelines(tmp_path, settings):
    oracle = models.save_latent(tmp_path, **settings)
    [theirs] = oracle(generator=torch.Generator().manual_seed(11), num_inference_steps=10, output_type="np").images
    [ours] = denoised.load(tmp_path, device="cpu", precision="fp32").generate(seed=11, sampler="ddim", steps=10)
    assert ours.size == (16, 16) and np.asarray(ours).std() > 5
    assert np.abs(np.asarray(ours) - (theirs * 255).round()).max() <= 2


def test_settings_that_old_files_lack_get_their_true_values(latent, tmp_path):
    folder = shutil.copytree(latent, tmp_path / "old")
    for name, setting in [("vqvae/config.json", "scaling_factor"), ("scheduler/scheduler_config.json", "clip_sample")]:
        config = json.loads((folder / name).read_text())
        del config[setting]
        (folder / name).write_text(json.dumps(config))
    assert checkpoints.load(str(folder)).fingerprint == checkpoints.load(str(latent)).fingerprint


def test_the_fingerprint_follows_the_autoencoder(latent, tmp_path):
    pipeline = LDMPipeline.from_pretrained(latent)
    pipeline.vqvae.decoder.conv_out.bias.data += 1e-3
    pipeline.save_pretrained(tmp_path)
    assert checkpoints.load(str(tmp_path)).fingerprint != checkpoints.load(str(latent)).fingerprint


@pytest.mark.parametrize("part", ["unet", "checkpoint-5", "checkpoint-5/unet"])
def test_the_unet_of_a_latent_pipeline_is_never_served_as_pixels(latent, tmp_path, part):
    folder = shutil.copytree(latent, tmp_path / "ldm")
    shutil.copytree(folder / "unet", folder / "checkpoint-5/unet")
    assert checkpoints.load(str(folder / part)).fingerprint == checkpoints.load(str(latent)).fingerprint
    (folder / "vqvae").rename(tmp_path / "vqvae")
    with pytest.raises(UserError, match=r"vqvae/config\.json is missing"):
        checkpoints.load(str(folder / part))
    (folder / "model_index.json").unlink()
    (tmp_path / "vqvae").rename(folder / "vqvae")
    assert checkpoints.load(str(folder / part)).shape == (3, 16, 16)


def test_what_an_edit_keeps_comes_back_exactly(model):
    [masked], [untouched] = (
        model.edit(file_of(PICTURE), file_of(MASK), steps=4),
        model.edit(file_of(PICTURE), strength=0),
    )
    assert (np.asarray(masked) == PICTURE)[~MASK].all() and (np.asarray(masked) != PICTURE)[MASK].mean() > 0.9
    assert (np.asarray(untouched) == PICTURE).all()
    *_, [last] = model.trajectory(file_of(PICTURE), file_of(MASK), steps=4)
    assert (np.asarray(last) == PICTURE)[~MASK].all()


def test_a_preview_needs_no_decoding_and_is_exact_for_a_linear_decoder(tmp_path):
    models.save_latent(tmp_path, **AUTOENCODERS["kl"], scaling_factor=1)
    checkpoint = checkpoints.load(str(tmp_path))
    linear = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.Upsample(scale_factor=2))
    checkpoint.autoencoder.decoder = linear.requires_grad_(False)
    codec, states = Pipeline.untuned(checkpoint).codec, torch.randn(2, 3, 8, 8)
    pictures = codec.decode(states).result().pixels
    codec.preview(states)
    checkpoint.autoencoder.decoder = None
    assert np.abs(codec.preview(states).astype(int) - pictures).max() <= 1 < pictures.std()


def test_nan_in_a_state_is_not_quantised_into_a_picture(latent):
    states = torch.zeros(2, 3, 8, 8)
    states[1, 0, 0, 0] = torch.nan
    assert Pipeline.untuned(checkpoints.load(str(latent))).codec.decode(states).result().finite == [True, False]


def test_what_needs_pixels_is_refused(latent, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/0.png").write_bytes(file_of(PICTURE))
    for arguments, words in [
        (["calibrate", latent], "calibrating a latent model is not implemented"),
        (["evaluate", latent, tmp_path / "data"], "--images 0 skips it"),
        (["train", tmp_path / "data", "--out", tmp_path / "out", "--init", latent], "training a latent"),
    ]:
        result = call(*arguments)
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_it_is_served_with_the_same_bytes_under_load_and_after_a_restart(deployment, latent):
    fields = {"sampler": "euler-a", "steps": 300}
    client, worker = deployment.start_api().client, deployment.start_worker(latent)
    [card] = client.get("/v1/models").json()["models"]
    assert (card["width"], card["height"], card["channels"]) == (16, 16, 3)
    [alone] = client.draw(seed=7, **fields)
    job = client.running(client.submit(seed=3, n=9, **fields))
    assert pixels(client.get(job["urls"]["preview"]).content).shape == (48, 48, 3)
    worker.terminate()
    deployment.start_worker(latent)
    edit = client.post("/v1/edit", files={"image": file_of(PICTURE), "mask": file_of(MASK)}, data={"steps": 3}).json()
    assert client.pictures(job)[4] == alone
    assert (png.decode(client.pictures(edit)[0]) == PICTURE)[~MASK].all()
