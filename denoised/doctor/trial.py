"""The checks that run a model as a worker would."""

import resource
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from denoised.doctor.finding import Finding
from denoised.model import drawing
from denoised.model.checkpoint import Checkpoint
from denoised.model.devices import explain_out_of_memory
from denoised.model.loading import repertoire_of
from denoised.model.network import Network
from denoised.model.repertoire import Repertoire
from denoised.model.step import step
from denoised.model.tiles import same_bits
from denoised.settings import Settings
from denoised.worker.cards import card_of

TIMING_SECONDS = 3
COMPARED_STEPS = 2


def try_model(checkpoint: Checkpoint, device: torch.device, settings: Settings) -> Iterator[Finding]:
    with explain_out_of_memory(f"{device} ran out of memory in a full batch; stop what else uses it"):
        network = Network(checkpoint, device, settings.precision, settings.compile)
        yield _form(network)
        repertoire = repertoire_of(network)
        yield _same_bytes(network, repertoire)
        yield _speed(network, repertoire)
    yield _peak_memory(device)


def _form(network: Network) -> Finding:
    text = f"{network.form} {network.precision} on {network.device}, {network.distance:.2%} from fp32"
    if not network.rejected:
        return Finding("Network", text)
    remedy = "report this; DENOISED_PRECISION=fp32 or DENOISED_COMPILE=false may avoid it"
    return Finding("Network", f"{text}, and not using {'; '.join(network.rejected)}; {remedy}", is_fault=True)


def _same_bytes(network: Network, repertoire: Repertoire) -> Finding:
    table = repertoire.table("dpmpp-sde", COMPARED_STEPS)

    def draw(seeds: Sequence[int]) -> Tensor:
        return drawing.finish(network, drawing.start(network.checkpoint, table, seeds), len(seeds))

    seeds = range(network.batch + 1)  # The last row is alone in its tile.
    expected = draw(seeds)
    if not expected.isfinite().all():
        return Finding("Same bytes", "the network gives NaN or infinity; set DENOISED_PRECISION=fp32", is_fault=True)
    sizes = sorted({1, len(seeds) // 2, len(seeds)})
    if all(same_bits(draw(seeds[::-1][:size]), expected.flip(0)[:size]) for size in sizes):
        return Finding("Same bytes", f"in batches of {', '.join(map(str, sizes))}, and in reverse order")
    remedy = "report this, and try DENOISED_PRECISION=fp32"
    return Finding("Same bytes", f"a seed's picture depends on its batch; {remedy}", is_fault=True)


def _speed(network: Network, repertoire: Repertoire) -> Finding:
    """From the time of whole batches' steps, since one picture of a large model can outlast the check."""
    defaults = card_of("", repertoire).defaults
    table = repertoire.table(defaults.sampler, defaults.steps)
    fresh = drawing.start(network.checkpoint, table, range(network.batch))
    rows, steps, began = fresh, 0, time.perf_counter()
    while time.perf_counter() - began < TIMING_SECONDS:
        rows, steps = step(network, fresh if rows[0].done else rows), steps + 1
        rows[0].x.cpu()  # Waits for a GPU to finish.
    rate = len(rows) * steps / len(table) / (time.perf_counter() - began)
    return Finding("Speed", f"{rate:.3g} images a second with {defaults.sampler} in {defaults.steps} steps")


def _peak_memory(device: torch.device) -> Finding:
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB on the host"
    if device.type == "cuda":
        text += f", {torch.cuda.max_memory_allocated(device) / 1e6:,.0f} MB on {device}"
    return Finding("Peak memory", text)
