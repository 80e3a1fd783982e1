"""The servers to beat. Each answers POST /v1/generate {n, seed, steps} with a PNG."""

import sys
from functools import partial

import litserve
import numpy as np
import torch
import uvicorn
from diffusers import UNet2DModel
from fastapi import FastAPI, Response

from benchmarks.openvino_peer import pixel_unet
from benchmarks.reference import unipc_karras
from benchmarks.unet import tuned_diffusers
from denoised.model import checkpoints
from denoised.model.runtime import devices
from denoised.pictures import png
from denoised.settings import DEFAULT_MODEL

BATCH = 8
NATIVE_DTYPE = devices.DTYPES[devices.native_precision(torch.device("cpu"))]


def load_unet():
    return UNet2DModel.from_pretrained(checkpoints.load(DEFAULT_MODEL).folder).requires_grad_(False)


def seeds_of(request):
    return range(request["seed"], request["seed"] + request["n"])


def answer(pixels):
    return Response(png.encode(png.sheet(list(pixels))), media_type="image/png")


def run_stock(port):
    """diffusers in fp32 behind FastAPI, one request at a time."""
    app, unet = FastAPI(), load_unet()

    @app.post("/v1/generate")
    async def generate(request: dict):
        return answer(unipc_karras(lambda x, t: unet(x, t).sample, seeds_of(request), request["steps"]))

    uvicorn.run(app, port=port, log_level="warning")


NETWORKS = {
    "tuned": partial(tuned_diffusers, dtype=NATIVE_DTYPE, compiled=True),
    "openvino": partial(pixel_unet, in_int8=False),
    "openvino-int8": partial(pixel_unet, in_int8=True),
}


class Batching(litserve.LitAPI):
    """One of the networks behind LitServe's dynamic batching."""

    def __init__(self, name):
        super().__init__(max_batch_size=BATCH, batch_timeout=0.01, api_path="/v1/generate")
        self.name = name

    def setup(self, device):
        devices.prepare(torch.device("cpu"))  # The same allocator settings as ours.
        self.unet = NETWORKS[self.name](load_unet())
        for rows in (1, BATCH):
            self.predict([{"n": rows, "seed": 0, "steps": 2}])

    def evaluate(self, x, timestep):
        """With the two compiled shapes: whole batches, then one by one."""
        whole = len(x) // BATCH * BATCH
        parts = [*x[:whole].split(BATCH), *x[whole:].split(1)]
        return torch.cat([self.unet(part.clone(), timestep) for part in parts if len(part)])

    def batch(self, requests):
        return requests

    @torch.no_grad()
    def predict(self, requests):
        pixels = unipc_karras(self.evaluate, [s for r in requests for s in seeds_of(r)], requests[0]["steps"])
        return np.split(pixels, np.cumsum([request["n"] for request in requests])[:-1])

    def encode_response(self, pixels):
        return answer(pixels)


def run_batching(name, port):
    server = litserve.LitServer(Batching(name), accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=port, log_level="warning", generate_client_file=False)


if __name__ == "__main__":
    peer, port = sys.argv[1], int(sys.argv[2])
    if peer == "stock":
        run_stock(port)
    else:
        run_batching(peer, port)
