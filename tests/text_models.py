"""Small random text-to-picture pipelines, made by diffusers and transformers so that they can serve as the oracle."""

import string

import torch
from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPConfig,
    CLIPImageProcessor,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

from tests.models import TINY_AUTOENCODER, with_random_norms

TOKENS = 24
SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
_LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
_UNET = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 16,
}
UNETS = {
    "sd1": _UNET,
    "sd2": _UNET | {"use_linear_projection": True, "attention_head_dim": (2, 4), "upcast_attention": True},
    "t5": _UNET,
    "inpainting": _UNET | {"in_channels": 9},
    "sdxl": _UNET
    | {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "use_linear_projection": True,
        "attention_head_dim": (2, 4),
        "transformer_layers_per_block": (1, 2),
        "cross_attention_dim": 32,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 6 * 8 + 12,
    },
}
FULL_SIZE_UNETS = {
    "sd15": {"sample_size": 64, "cross_attention_dim": 768},
    "sdxl": UNETS["sdxl"]
    | {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 2,
        "norm_num_groups": 32,
        "attention_head_dim": (5, 10, 20),
        "transformer_layers_per_block": (1, 2, 10),
        "cross_attention_dim": 2048,
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


def tokenizer(**options):
    """Each byte is a token."""
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({word: i for i, word in enumerate(words)}, [], model_max_length=TOKENS, **options)


def text_model(kind):
    marks = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    return with_random_norms(
        kind(CLIPTextConfig(**_LAYERS, **marks, max_position_embeddings=TOKENS, projection_dim=12))
    )


def t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    config = T5Config(vocab_size=len(pieces), d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    config.use_attention_mask = True
    words = T5Tokenizer([(piece, 0.0) for piece in pieces], extra_ids=0, model_max_length=TOKENS)
    return {"text_encoder": T5EncoderModel(config).eval(), "tokenizer": words}


def safety_checker():
    """As it is made, it objects to nothing."""
    config = CLIPConfig(vision_config=_LAYERS | {"image_size": 12, "patch_size": 4}, projection_dim=12)
    checker = StableDiffusionSafetyChecker(config).eval()
    for concepts in (checker.concept_embeds, checker.special_care_embeds):
        concepts.data.normal_()
    for thresholds in (checker.concept_embeds_weights, checker.special_care_embeds_weights):
        thresholds.data.fill_(2)
    return {"safety_checker": checker, "feature_extractor": CLIPImageProcessor(size=12, crop_size=12)}


def pipeline(family="sd1", scheduler=None, checked=False):
    """It draws at 16×16."""
    torch.manual_seed(0)
    parts = {
        "unet": with_random_norms(UNet2DConditionModel(**UNETS[family])),
        "vae": with_random_norms(AutoencoderKL(**TINY_AUTOENCODER | {"scaling_factor": 0.8})),
        "scheduler": scheduler or EulerDiscreteScheduler(**SCHEDULE),
        "text_encoder": text_model(CLIPTextModel),
        "tokenizer": tokenizer(),
    }
    if family == "t5":
        parts |= t5()
    if family == "sdxl":
        second = {"text_encoder_2": text_model(CLIPTextModelWithProjection), "tokenizer_2": tokenizer(pad_token="!")}
        made = StableDiffusionXLPipeline(**parts, **second, add_watermarker=False)
    else:
        safety = safety_checker() if checked else {"safety_checker": None, "feature_extractor": None}
        made = StableDiffusionPipeline(**parts, **safety, requires_safety_checker=checked)
    made.set_progress_bar_config(disable=True)
    return made


def save(folder, *arguments, **options):
    made = pipeline(*arguments, **options)
    made.save_pretrained(folder)
    return made
