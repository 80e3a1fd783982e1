"""One U-Net evaluation on the CPU, beside its peers. It needs no download, Redis or install."""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config
from diffusers import DDPMPipeline

from benchmarks.openvino_peer import pixel_unet
from benchmarks.timing import median_seconds
from denoised.model import checkpoints
from denoised.model.checkpoints.random_weights import random_checkpoint
from denoised.model.loading import runner_for
from denoised.model.networks import int8
from denoised.model.runtime import devices
from denoised.settings import Settings

GFLOP = 12.1


def tuned_diffusers(unet, dtype, compiled):
    """(x, timestep) -> ε in that precision and channels-last; compiled with frozen weights."""
    unet = copy.deepcopy(unet).to(dtype, memory_format=torch.channels_last)
    if compiled:
        torch._inductor.config.freezing = True  # As an option of torch.compile, it comes too late to act.
        unet = torch.compile(unet, dynamic=False)
    return lambda x, t: unet(x.to(dtype, memory_format=torch.channels_last), t).sample.float()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of the default architecture with random weights")
    options, device = parser.parse_args(), torch.device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save(random_checkpoint(), Path(folder))
        model = checkpoints.load(options.model or folder)
        stock = DDPMPipeline.from_pretrained(model.folder).unet.to(device)
    ours = runner_for(model, device, Settings())
    dtype = devices.DTYPES[ours.precision]
    theirs = {
        "diffusers, stock": lambda x, t: stock(x, t).sample,
        "diffusers, tuned": tuned_diffusers(stock, dtype, compiled=False),
        "diffusers, compiled": tuned_diffusers(stock, dtype, compiled=True),
        "OpenVINO": pixel_unet(stock, in_int8=False),
        "OpenVINO, int8": pixel_unet(stock, in_int8=True),
    }
    if int8.is_supported():
        in_int8 = runner_for(model, device, Settings(precision="int8"))
        theirs[f"denoised, {in_int8.precision}"] = lambda x, t: in_int8(x, [int(t)] * len(x), [0] * len(x))
    matrix = torch.randn(2048, 2048).to(dtype)

    print(f"denoised is {ours.form} {ours.precision}")
    for batch in (1, 8):
        x, timestep = torch.randn(batch, *model.shape, device=device), torch.tensor(500, device=device)
        rivals = {name: partial(run, x, timestep) for name, run in theirs.items()}
        rivals["denoised"] = partial(ours, x, [500] * batch, [0] * batch)
        seconds = median_seconds(rivals | {"product": lambda: matrix @ matrix})
        peak = 2 * len(matrix) ** 3 / seconds.pop("product") / 1e9
        for name, taken in seconds.items():
            print(
                f"batch {batch:<4}{name:26}{1000 * taken / batch:8.2f} ms an image"
                f"{taken / seconds['denoised']:7.2f}× ours {GFLOP * batch / taken / peak:5.0%} of {peak:.0f} GFLOP/s"
            )


if __name__ == "__main__":
    main()
