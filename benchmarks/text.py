"""The Stable Diffusion 1.5 architecture at 512×512, with random weights, beside diffusers in bf16."""

import statistics
import tempfile
import time

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

from denoised.model.loading import load_pipeline
from denoised.settings import Settings
from tests import text_models
from tests.deployment import Deployment, megabytes

ROUNDS, STEPS, PROMPT = 3, 4, "a red fox"
AUTOENCODER = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
TEXT_ENCODER = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


def save_model(folder):
    """Returns diffusers' pipeline, in bf16 and channels-last."""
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
    made.to(torch.bfloat16).set_progress_bar_config(disable=True)
    for network in (made.unet, made.vae):
        network.to(memory_format=torch.channels_last)
    return made


def compare(name, ours, theirs):
    def seconds(work):
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS + 1)][1:]
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:28}{our_time:6.2f} s; diffusers {their_time:6.2f} s, {their_time / our_time:.2f}×", flush=True)


@torch.no_grad()
def networks(folder, peer):
    pipeline = load_pipeline(folder, Settings(device="cpu", precision="bf16"))
    x, text = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768).bfloat16()
    condition = pipeline.checkpoint.unet.any_condition()
    compare(
        "U-Net, one row", lambda: pipeline.denoiser(x, [500], [condition]), lambda: peer.unet(x.bfloat16(), 500, text)
    )
    compare("decoding", lambda: pipeline.codec.decode(x), lambda: peer.vae.decode(x.bfloat16()))


def service(folder, peer):
    with Deployment(folder, device="cpu", precision="bf16") as deployment:
        deployment.start_redis()
        began = time.perf_counter()
        worker = deployment.start_worker(folder)
        ready, client = time.perf_counter() - began, deployment.start_api().client
        request = {"json": {"prompt": PROMPT, "sampler": "euler", "steps": STEPS, "guidance": 1}}
        compare(
            f"{STEPS} unguided steps over HTTP",
            lambda: client.post("/v1/generate", **request, headers={"Accept": "image/png"}).raise_for_status(),
            lambda: peer(PROMPT, num_inference_steps=STEPS, guidance_scale=1),
        )
        print(
            f"worker: ready in {ready:.0f} s; {megabytes(worker):.0f} MB, {megabytes(worker, 'VmHWM'):.0f} at its peak"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model_folder:
        diffusers_pipeline = save_model(model_folder)
        networks(model_folder, diffusers_pipeline)
        service(model_folder, diffusers_pipeline)
