"""Moving from diffusers changes no picture: diffusers is the oracle."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMPipeline, EulerAncestralDiscreteScheduler, EulerDiscreteScheduler

import denoised
from denoised.model import checkpoints
from denoised.model.diffusion.forward import diffuse
from denoised.model.networks.fusion import fused
from denoised.model.pipeline import Pipeline
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling.samplers import general_table
from tests import models

CPU = torch.device("cpu")
SHORT_CHAIN = {"num_train_timesteps": 60, "beta_end": 0.15}

ARCHITECTURES = {
    "default": {},
    "ddpm": {"attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1},
    "scale-shift": {"resnet_time_scale_shift": "scale_shift"},
    "scale-shift with norm": {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 2},
    "resnet resampling": {
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
    },
    "resnet blocks": {
        "down_block_types": ("ResnetDownsampleBlock2D", "DownBlock2D"),
        "up_block_types": ("ResnetUpsampleBlock2D", "UpBlock2D"),
    },
    "classes": {"num_class_embeds": 3, "time_embedding_dim": 24},
    "grey, not square": {"in_channels": 1, "out_channels": 1, "sample_size": (16, 6)},
    "four channels": {
        "in_channels": 4,
        "out_channels": 4,
        "center_input_sample": True,
        "layers_per_block": 2,
    },
    "scaled middle": {"mid_block_scale_factor": 2, "dropout": 0.3, "attention_head_dim": 5},
    "no middle attention": {"add_attention": False},
    "no middle": {"mid_block_type": None},
}


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("settings", ARCHITECTURES.values(), ids=ARCHITECTURES)
@torch.no_grad()
def test_every_form_of_the_unet_is_diffusers(tmp_path, settings):
    oracle, unet = models.save(tmp_path, settings).unet, checkpoints.load(str(tmp_path)).unet
    x, timesteps = torch.randn(3, *unet.config.image_shape), torch.tensor([0.0, 417, 999])
    labels = torch.arange(3) if unet.class_embedding else None
    expected, condition = oracle(x, timesteps, labels).sample, unet.condition(timesteps, labels)
    for form in (unet, fused(unet, torch.float32), fused(unet, torch.float32, for_compiler=True)):
        assert distance(form(x, condition), expected) < 1e-5


@pytest.mark.parametrize(
    "settings", [{}, {"center_input_sample": False, "sample_size": (8, 12), "layers_per_block": 2}]
)
@torch.no_grad()
def test_every_form_of_ncsnpp_is_diffusers(tmp_path, settings):
    """Its pictures are from 0 to 1, and it gives the score. Ours is given the same picture and the same noise."""
    oracle, model = models.save_ncsnpp(tmp_path, **settings).unet, checkpoints.load(str(tmp_path))
    picture, noise, timesteps = torch.rand(3, *model.shape), torch.randn(3, *model.shape), np.array([0, 700.5, 1999])
    sigmas = torch.tensor(0.01 * (380 / 0.01) ** (timesteps / 1999), dtype=torch.float32)
    spread = sigmas[:, None, None, None]
    expected = -spread * oracle(picture + spread * noise, sigmas).sample
    x = diffuse(model.schedule.level(timesteps), 2 * picture - 1, noise)
    condition = model.unet.condition(x.new_tensor(timesteps), None)
    for form in (model.unet, fused(model.unet, torch.float32), fused(model.unet, torch.float32, for_compiler=True)):
        assert distance(form(x, condition), expected) < 1e-3
    assert general_table(model.schedule, "dpmpp-sde", 25).timesteps[0] == 1999


def assert_same_picture(folder, theirs, sampler, steps, eta=0.0):
    model = checkpoints.load(str(folder))
    network = ModelRunner(model, CPU, "fp32", compiled=False)
    pipeline = replace(Pipeline.untuned(model), denoiser=network)
    ours = pipeline.draw(pipeline.recipe(general_table(model.schedule, sampler, steps, eta)), [11]).pixels
    assert ours.std() > 5
    assert np.abs(ours - (theirs * 255).round()).max() <= 2


def seeded():
    return {"generator": torch.Generator().manual_seed(11), "output_type": "np"}


SCHEDULES = {
    "linear": {},
    "scaled linear, large variance": {"beta_schedule": "scaled_linear", "variance_type": "fixed_large"},
    "cosine, v": {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
    "cosine, epsilon": {"beta_schedule": "squaredcos_cap_v2", "variance_type": "fixed_small_log"},
    "given betas, x0": {"trained_betas": np.geomspace(1e-3, 0.3, 60).tolist(), "prediction_type": "sample"},
    "unclipped": {"clip_sample": False, "prediction_type": "v_prediction"},
    "trailing": {"timestep_spacing": "trailing", "clip_sample_range": 1.5},
    "linspace": {"timestep_spacing": "linspace"},
    "zero terminal SNR": {
        "rescale_betas_zero_snr": True,
        "prediction_type": "v_prediction",
        "timestep_spacing": "trailing",
    },
}


@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), {"beta_schedule": "sigmoid"}], ids=[*SCHEDULES, "sigmoid"])
def test_ddpm_over_its_whole_chain(tmp_path, schedule):
    oracle = models.save(tmp_path, scheduler=SHORT_CHAIN | schedule)
    assert_same_picture(tmp_path, oracle(num_inference_steps=60, **seeded()).images, "ddpm", 60)


@pytest.mark.parametrize("variance", ["learned", "learned_range"])
@torch.no_grad()
def test_learned_variance(tmp_path, variance):
    oracle = models.pipeline({"out_channels": 6}, SHORT_CHAIN | {"variance_type": variance})
    oracle.unet.conv_out.weight[3:] *= 0.1
    oracle.unet.conv_out.bias[3:] = 0.4  # A variance must be positive.
    oracle.save_pretrained(tmp_path)
    assert_same_picture(tmp_path, oracle(num_inference_steps=60, **seeded()).images, "ddpm", 60)


@pytest.mark.parametrize(("steps", "eta"), [(10, 0.0), (20, 0.7)])
@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), {"steps_offset": 1}], ids=[*SCHEDULES, "offset"])
def test_ddim_at_counts_that_divide_the_chain(tmp_path, schedule, steps, eta):
    saved = models.save(tmp_path, scheduler=SHORT_CHAIN | schedule)
    oracle = DDIMPipeline(saved.unet, saved.scheduler)
    assert_same_picture(tmp_path, oracle(num_inference_steps=steps, eta=eta, **seeded()).images, "ddim", steps, eta)


def test_a_ddpm_pipeline_saved_with_a_ddim_scheduler_is_matched_by_ddim(tmp_path):
    oracle = DDPMPipeline(models.pipeline().unet, DDIMScheduler(**SHORT_CHAIN))
    oracle.save_pretrained(tmp_path)
    assert_same_picture(tmp_path, oracle(num_inference_steps=60, **seeded()).images, "ddim", 60)


EULER_CASES = {
    "linspace": ({}, 7),
    "leading": ({"timestep_spacing": "leading", "steps_offset": 1, "beta_schedule": "scaled_linear"}, 7),
    "trailing, one step": ({"timestep_spacing": "trailing"}, 1),
    "zero terminal SNR": (SCHEDULES["zero terminal SNR"], 6),
}


@pytest.mark.parametrize(("schedule", "steps"), EULER_CASES.values(), ids=EULER_CASES)
@pytest.mark.parametrize(
    ("sampler", "kind"), [("euler", EulerDiscreteScheduler), ("euler-a", EulerAncestralDiscreteScheduler)]
)
@torch.no_grad()
def test_euler_under_the_checkpoints_own_spacing(tmp_path, sampler, kind, schedule, steps):
    unet, scheduler = models.pipeline().unet, kind(beta_end=0.003, **schedule)
    DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    generator = torch.Generator().manual_seed(11)
    scheduler.set_timesteps(steps)
    x = torch.randn(1, 3, 8, 8, generator=generator) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        output = unet(scheduler.scale_model_input(x, timestep), timestep[None]).sample
        x = scheduler.step(output, timestep, x, generator=generator).prev_sample
    assert_same_picture(tmp_path, (x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy(), sampler, steps)


@torch.no_grad()
def guided_picture(unet, scheduler, steps, label, scale, **step_options):
    """Classifier-free guidance (Ho & Salimans 2022). The last class embedding stands for no class."""
    generator = torch.Generator().manual_seed(11)
    x = torch.randn(1, 3, 8, 8, generator=generator)
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        conditioned = unet(x, timestep, torch.tensor([label])).sample
        unconditioned = unet(x, timestep, torch.tensor([unet.config.num_class_embeds - 1])).sample
        output = unconditioned + scale * (conditioned - unconditioned)
        x = scheduler.step(output, timestep, x, generator=generator, **step_options).prev_sample
    return ((x[0] / 2 + 0.5).clamp(0, 1) * 255).round().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(("sampler", "steps"), [("ddpm", 60), ("ddim", 10)])
@pytest.mark.parametrize(("prediction", "scale"), [("epsilon", 3), ("v_prediction", 7.5), ("epsilon", 0)])
def test_guidance(tmp_path, prediction, scale, sampler, steps):
    saved = models.save(tmp_path, {"num_class_embeds": 3}, SHORT_CHAIN | {"prediction_type": prediction})
    (tmp_path / "denoised.json").write_text(json.dumps({"classes": ["cat", "dog"], "guidance": 2}))
    scheduler, options = saved.scheduler, {}
    if sampler == "ddim":  # Guided, ours takes ε from the clipped x₀, which diffusers does on request.
        scheduler, options = DDIMScheduler.from_config(scheduler.config), {"use_clipped_model_output": True}
    model = denoised.load(tmp_path, device="cpu", precision="fp32")
    ours, unguided = (
        np.asarray(model.generate(seed=11, label="dog", guidance=guidance, sampler=sampler, steps=steps)[0])
        for guidance in (scale, 1)
    )
    theirs = guided_picture(saved.unet, scheduler, steps, 1, scale, **options)
    assert np.abs(ours - theirs).max() <= 2
    assert np.abs(unguided - theirs).max() > 10
