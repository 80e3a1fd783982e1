"""The Stable Diffusion 1.5 architecture, with random weights."""

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

from tests import text_models

PROMPT = "a red fox"
AUTOENCODER = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
TEXT_ENCODER = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


def save_model(folder):
    """Returns diffusers' pipeline."""
    torch.manual_seed(0)
    tokenizer = text_models.tokenizer()
    tokenizer.model_max_length = 77
    made = StableDiffusionPipeline(
        unet=UNet2DConditionModel(**text_models.FULL_SIZE_UNETS["sd15"]).eval(),
        vae=AutoencoderKL(**AUTOENCODER).eval(),
        text_encoder=CLIPTextModel(CLIPTextConfig(**TEXT_ENCODER)).eval(),
        tokenizer=tokenizer,
        scheduler=EulerDiscreteScheduler(**text_models.SCHEDULE),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    made.save_pretrained(folder)
    made.set_progress_bar_config(disable=True)
    return made
