"""The real worker around a network that is slow, trivial, or faulty at a chosen timestep."""

import argparse
import logging
import os
import sys
import time

import torch

from denoised.model import checkpoints
from denoised.model.cards import cards_of
from denoised.model.codec import PixelCodec
from denoised.model.pipeline import Pipeline
from denoised.model.runtime import devices
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling import fitted
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.pictures.encoder import Encoder
from denoised.queue.connection import Connection
from denoised.results.folder_store import FolderStore
from denoised.results.storage import Storage
from denoised.settings import parse_model, read_settings
from denoised.worker.engine import Engine
from denoised.worker.io_loop import ServedModel
from denoised.worker.main import Worker

CURSED_TIMESTEP = 666  # Of the samplers that tests use, only ddim in three steps visits it.
CURSED_REQUEST = {"sampler": "ddim", "steps": 3}
CURSED_SEED = 13
CURSED_NOISE = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(CURSED_SEED))[0, 0, 0]


def rig(network, options):
    def evaluate(x, timesteps, conditions):
        time.sleep(options.delay)
        cursed = [row for row, timestep in enumerate(timesteps) if timestep == CURSED_TIMESTEP]
        if options.fault == "memory" and len(x) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if cursed and options.fault == "crash":
            os._exit(139)
        if cursed and options.fault == "sticky":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if cursed and options.fault == "hang":
            time.sleep(3600)
        output = network(x, timesteps, conditions) if network else x * 0.999
        if options.fault in ("nan", "inf"):
            output[cursed, 0, 0, 0] = float(options.fault)
        if options.fault == "seed":
            output[x[:, 0, 0, 0] == CURSED_NOISE] = torch.nan
        return output

    return evaluate


def short_of_memory_at_first(function):
    errors = [torch.AcceleratorError("CUDA error: out of memory"), MemoryError()]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


def dying_after(function):
    def call(*arguments):
        function(*arguments)
        os._exit(139)

    return call


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--trivial", action="store_true")
    faults = ["crash", "sticky", "hang", "nan", "inf", "memory", "elsewhere", "seed", "uncommitted"]
    parser.add_argument("--fault", choices=faults)
    options = parser.parse_args()
    logging.basicConfig(level="INFO")
    spec, cpu = parse_model(options.model), torch.device("cpu")
    devices.prepare(cpu)
    if options.trivial:
        torch.set_num_threads(1)  # As on a GPU's host.
    loaded, settings = checkpoints.load(spec.source), read_settings()
    samplers = SamplerSet(loaded, fitted.history(loaded))
    network = None if options.trivial else ModelRunner(loaded, cpu, settings.precision)
    precision, signature = (network.precision, network.signature) if network else ("fp32", "trivial")
    pipeline = Pipeline(loaded, rig(network, options), samplers, options.batch, precision, signature)
    if options.fault == "elsewhere":
        for owner, name in [(Pipeline, "prepare"), (PixelCodec, "decode"), (Encoder, "encode")]:
            setattr(owner, name, short_of_memory_at_first(getattr(owner, name)))
    if options.fault == "uncommitted":
        FolderStore.put = dying_after(FolderStore.put)
    model = ServedModel(cards_of(spec.name, pipeline), Engine(pipeline))
    connection = Connection(settings)
    sys.exit(Worker([model], connection, Storage(connection)).run())


if __name__ == "__main__":
    main()
