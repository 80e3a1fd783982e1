"""The default model's architecture with random weights: as costly to run, with nothing to download."""

import torch

from denoised.model.checkpoints.checkpoint import Checkpoint
from denoised.model.checkpoints.metadata import Metadata
from denoised.model.diffusion.schedule import Schedule
from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture

DEFAULT_ARCHITECTURE = Architecture(
    sample_size=32,
    block_out_channels=(128, 256, 256, 256),
    down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    attention_head_dim=None,
    downsample_padding=0,
)


def random_checkpoint() -> Checkpoint:
    torch.manual_seed(0)  # The same weights each time, so that they are compiled once.
    return Checkpoint(UNet(DEFAULT_ARCHITECTURE).eval().requires_grad_(False), Schedule(), Metadata())
