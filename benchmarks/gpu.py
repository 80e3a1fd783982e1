"""On a GPU, beside diffusers in fp16: the U-Net alone, and pictures over HTTP. The weights are random."""

import argparse
import copy
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from diffusers import DDPMPipeline, UniPCMultistepScheduler

from benchmarks import load, stable_diffusion
from benchmarks.timing import median_seconds
from denoised.model import checkpoints
from denoised.model.checkpoints.random_weights import random_checkpoint
from denoised.model.loading import load_runner
from denoised.model.networks.text_unet import EncodedText
from denoised.settings import Settings
from tests.deployment import Deployment

PIXEL_STEPS, TEXT_STEPS, SECONDS = 15, 20, 5


def finished(run, *arguments):
    torch.compiler.cudagraph_mark_step_begin()
    run(*arguments)
    torch.cuda.synchronize()


def compare_unets(folder, peer, batches, text=None):
    ours = load_runner(folder, Settings(device="cuda"))
    print(f"denoised is {ours.form} {ours.precision}, {ours.distance:.1%} from fp32")
    condition = 0 if text is None else ours.checkpoint.unet.prompt(EncodedText(text[0], None), 512, 512)
    compiled = torch.compile(copy.deepcopy(peer), mode="reduce-overhead", fullgraph=True, dynamic=False)
    for batch in batches:
        x = torch.randn(batch, *ours.checkpoint.state_shape, device="cuda")
        inputs = [x.to(torch.float16, memory_format=torch.channels_last), torch.tensor(500, device="cuda")]
        inputs += [] if text is None else [text.half().repeat(batch, 1, 1)]
        seconds = median_seconds(
            {
                "denoised": partial(finished, ours, x, [500] * batch, [condition] * batch),
                "diffusers": partial(finished, peer, *inputs),
                "diffusers, compiled": partial(finished, compiled, *inputs),
            }
        )
        for name, taken in seconds.items():
            print(f"{batch:4} rows  {name:22}{1000 * taken:7.2f} ms{taken / seconds['denoised']:7.2f}× ours")


@contextmanager
def service(folder):
    with tempfile.TemporaryDirectory() as data, Deployment(data, device="cuda") as deployment:
        deployment.start_redis()
        began = time.perf_counter()
        deployment.start_worker(folder)
        print(f"the worker is ready in {time.perf_counter() - began:.0f} s")
        yield deployment.start_api().port


def compare_pictures(port, peer, clients, **fields):
    """`peer` draws a number of pictures in this process, all of the clients' in one batch."""
    pictures, requests = clients * fields["n"], [load.post(**fields)] * clients
    theirs = pictures / median_seconds({"peer": partial(peer, pictures)}, rounds=1, warm_ups=1)["peer"]
    load.rate(port, requests, 1)
    ours = fields["n"] * load.rate(port, requests, SECONDS)
    print(f"{clients} clients of {fields['n']}: {ours:.2f} images/s, diffusers {theirs:.2f}: {ours / theirs:.2f}×")


def pixel_model(folder):
    checkpoints.save(random_checkpoint(), Path(folder))
    stock = DDPMPipeline.from_pretrained(folder)
    unet = stock.unet.to("cuda", torch.float16, memory_format=torch.channels_last)
    scheduler = UniPCMultistepScheduler.from_config(stock.scheduler.config)

    def draw(pictures):
        x = torch.randn(pictures, 3, 32, 32, device="cuda")
        scheduler.set_timesteps(PIXEL_STEPS)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x.half(), timestep).sample.float(), timestep, x).prev_sample
        return x.cpu()

    compare_unets(folder, unet, (1, 64, 256))
    with service(folder) as port:
        for clients, n in ((1, 1), (16, 1), (8, 64)):
            compare_pictures(port, draw, clients, n=n, sampler="unipc", steps=PIXEL_STEPS)


def text_model(folder):
    peer = stable_diffusion.save_model(folder).to("cuda", torch.float16)
    peer.unet.to(memory_format=torch.channels_last)

    def draw(pictures):
        return peer(stable_diffusion.PROMPT, num_inference_steps=TEXT_STEPS, num_images_per_prompt=pictures)

    compare_unets(folder, peer.unet, (2, 8), torch.randn(1, 77, 768, device="cuda"))
    request = {"prompt": stable_diffusion.PROMPT, "sampler": "euler", "steps": TEXT_STEPS, "guidance": 7.5}
    with service(folder) as port:
        for clients in (1, 8):
            compare_pictures(port, draw, clients, n=1, **request)


if __name__ == "__main__":
    architectures = {"default": pixel_model, "sd15": text_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=architectures)
    compare = architectures[parser.parse_args().architecture]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as model_folder, torch.no_grad():
        compare(model_folder)
