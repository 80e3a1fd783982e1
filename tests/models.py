"""Small random models, made by diffusers so that it can serve as the oracle."""

import torch
from diffusers import (
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    LDMPipeline,
    ScoreSdeVePipeline,
    ScoreSdeVeScheduler,
    UNet2DModel,
    VQModel,
)

TINY = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
DDPM_256 = {
    "sample_size": 256,
    "block_out_channels": (128, 128, 256, 256, 512, 512),
    "down_block_types": ("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
}
TINY_NCSNPP = {
    "block_out_channels": (32, 32, 64),
    "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D", "SkipDownBlock2D"),
    "up_block_types": ("SkipUpBlock2D", "AttnSkipUpBlock2D", "SkipUpBlock2D"),
    "time_embedding_type": "fourier",
    "norm_num_groups": None,
    "norm_eps": 1e-6,
    "attention_head_dim": None,
    "mid_block_scale_factor": 2**0.5,
    "center_input_sample": True,
}
TINY_AUTOENCODER = {
    "block_out_channels": (8, 16),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "norm_num_groups": 4,
    "scaling_factor": 1.0,
}


@torch.no_grad()
def with_random_norms(network):
    """As initialised, norms do nothing, and a fault in their use would go unseen."""
    for name, parameter in network.named_parameters():
        if "norm" in name:
            parameter += 0.1 * torch.randn_like(parameter)
    return network.eval()


def pipeline(unet=None, scheduler=None, seed=0):
    torch.manual_seed(seed)
    network = with_random_norms(UNet2DModel(**TINY | (unet or {})))
    made = DDPMPipeline(network, DDPMScheduler(**(scheduler or {})))
    made.set_progress_bar_config(disable=True)
    return made


def save(folder, unet=None, scheduler=None, seed=0):
    made = pipeline(unet, scheduler, seed)
    made.save_pretrained(folder)
    return made


def save_ncsnpp(folder, **unet):
    made = ScoreSdeVePipeline(pipeline(TINY_NCSNPP | unet).unet, ScoreSdeVeScheduler(sigma_max=380))
    made.save_pretrained(folder)
    return made


def save_latent(folder, kind=VQModel, **settings):
    """It draws at 16×16."""
    unet, autoencoder = pipeline().unet, with_random_norms(kind(**TINY_AUTOENCODER | settings))
    if kind is VQModel:  # As initialised, its vectors are all but zero.
        autoencoder.quantize.embedding.weight.data.normal_()
    scheduler = DDIMScheduler(num_train_timesteps=1000, beta_end=0.005, clip_sample=False)
    made = LDMPipeline(autoencoder, unet, scheduler)
    made.set_progress_bar_config(disable=True)
    made.save_pretrained(folder)
    return made
