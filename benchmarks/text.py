"""The Stable Diffusion 1.5 architecture at 512×512, with random weights, beside diffusers and OpenVINO in bf16."""

import tempfile
import time

import torch

from benchmarks import openvino_peer
from benchmarks.stable_diffusion import PROMPT, save_model
from benchmarks.timing import median_seconds
from denoised.model.loading import load_pipeline
from denoised.model.networks.text_unet import EncodedText
from denoised.model.runtime.runner import relative_distance
from denoised.settings import DEFAULT_MODEL, Settings
from tests.deployment import Deployment, megabytes

ROUNDS, STEPS = 5, 4
REQUEST = {"prompt": PROMPT, "sampler": "euler", "steps": STEPS, "guidance": 1}


def compare(title, rivals, distance=None):
    """`distance` gives that of a rival's result from fp32."""
    seconds = median_seconds(rivals, ROUNDS, repeats=1, warm_ups=1)
    for name, taken in seconds.items():
        error = f", {distance(rivals[name]()):.2%} from fp32" if distance else ""
        print(f"{title:28}{name:10}{taken:6.2f} s, {taken / seconds['denoised']:.2f}× ours{error}", flush=True)


def evaluate(unet, x, timestep, text):
    return unet(x.to(unet.dtype), timestep, text.to(unet.dtype)).sample.float()


def decode(autoencoder, x):
    return autoencoder.decode(x.to(autoencoder.dtype) / autoencoder.config.scaling_factor).sample.float()


@torch.no_grad()
def networks(folder, peer):
    """It leaves the peer in bf16 and channels-last."""
    x, timestep, text = inputs = torch.randn(1, 4, 64, 64), torch.tensor([500.0]), torch.randn(1, 77, 768)
    exact_noise, exact_picture = evaluate(peer.unet, *inputs), decode(peer.vae, x).clamp(-1, 1)
    openvino_unet = openvino_peer.compiled(openvino_peer.converted(peer.unet, evaluate, *inputs))
    openvino_decoder = openvino_peer.compiled(openvino_peer.converted(peer.vae, decode, x))
    peer.to(torch.bfloat16)
    for network in (peer.unet, peer.vae):
        network.to(memory_format=torch.channels_last)

    ours = load_pipeline(folder, Settings(device="cpu", precision="bf16"))
    prompt = ours.checkpoint.unet.prompt(EncodedText(text[0], None), 512, 512)
    unets = {
        "denoised": lambda: ours.denoiser(x, timestep.tolist(), [prompt]),
        "diffusers": lambda: evaluate(peer.unet, *inputs),
        "OpenVINO": lambda: openvino_unet(*inputs),
    }
    decoders = {
        "denoised": lambda: torch.from_numpy(ours.codec.decode(x).result().pixels).permute(0, 3, 1, 2) / 127.5 - 1,
        "diffusers": lambda: decode(peer.vae, x),
        "OpenVINO": lambda: openvino_decoder(x),
    }
    ours.warm_up()  # Its allocator settings serve the peers too.
    compare("U-Net, one row", unets, lambda noise: relative_distance(noise, exact_noise))
    compare("decoding", decoders, lambda picture: relative_distance(picture.clamp(-1, 1), exact_picture))


def draw(client, **fields):
    return client.post("/v1/generate", json=fields, headers={"Accept": "image/png"}).raise_for_status()


def service(folder, peer):
    with tempfile.TemporaryDirectory() as data, Deployment(data, device="cpu", precision="bf16") as deployment:
        deployment.start_redis()
        began = time.perf_counter()
        worker = deployment.start_worker(folder)
        ready, client = time.perf_counter() - began, deployment.start_api().client
        rivals = {
            "denoised": lambda: draw(client, **REQUEST),
            "diffusers": lambda: peer(PROMPT, num_inference_steps=STEPS, guidance_scale=1),
        }
        compare(f"{STEPS} unguided steps over HTTP", rivals)
        print(
            f"worker: ready in {ready:.0f} s; {megabytes(worker):.0f} MB, {megabytes(worker, 'VmHWM'):.0f} at its peak"
        )


def small_beside_large(folder):
    """One worker serves this model and the default one, with a lease that is shorter than a step."""
    settings = {"device": "cpu", "precision": "bf16", "lease_seconds": 0.6}
    with tempfile.TemporaryDirectory() as data, Deployment(data, **settings) as deployment:
        deployment.start_redis()
        deployment.start_worker(f"large={folder}", f"small={DEFAULT_MODEL}")
        client = deployment.start_api().client

        def small_seconds():
            began = time.perf_counter()
            draw(client, model="small")
            return time.perf_counter() - began

        alone, beside = min(small_seconds() for _ in range(5)), []
        job = client.submit(model="large", n=3, **REQUEST)
        while (job := client.job(job))["status"] in ("queued", "running"):
            beside.append(small_seconds())
        print(
            f"32×32: {alone:.2f} s alone; at most {max(beside):.2f} s in {len(beside)} requests beside 512×512,"
            f" which {job['status']}; {client.metric('recoveries_total'):.0f} leases lapsed"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model_folder:
        diffusers_pipeline = save_model(model_folder)
        networks(model_folder, diffusers_pipeline)
        service(model_folder, diffusers_pipeline)
        small_beside_large(model_folder)
