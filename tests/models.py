"""Small random models, made by diffusers so that it can serve as the oracle."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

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


def pipeline(unet=None, scheduler=None, seed=0):
    torch.manual_seed(seed)
    network = UNet2DModel(**TINY | (unet or {})).eval()
    with torch.no_grad():  # As initialised, norms do nothing, and a fault in their use would go unseen.
        for name, parameter in network.named_parameters():
            if "norm" in name:
                parameter += 0.1 * torch.randn_like(parameter)
    made = DDPMPipeline(network, DDPMScheduler(**(scheduler or {})))
    made.set_progress_bar_config(disable=True)
    return made


def save(folder, unet=None, scheduler=None, seed=0):
    made = pipeline(unet, scheduler, seed)
    made.save_pretrained(folder)
    return made
