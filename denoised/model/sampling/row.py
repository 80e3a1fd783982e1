"""One image on its way from noise: everything that it takes to go on, here or in another process."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from denoised.jobs.request import class_of, evaluations_per_step
from denoised.model.networks.denoiser import Condition
from denoised.model.sampling.table import Column, Table

STATE_FORMAT = 1


class KeptPixels(NamedTuple):
    """The part of an edit's picture that is put back after decoding, where a codec would not give it exactly."""

    pixels: np.ndarray  # (H, W, C)
    where: np.ndarray  # (H, W, 1)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What the images of one request share."""

    table: Table
    conditions: Sequence[Condition] = (0,)  # Seeds take them in turn.
    guidance: float = 1.0
    unconditional: Condition = 0  # What guidance steers away from.
    source: Tensor | None = None  # An edit's picture, as a state.
    repaint: Tensor | None = None  # Where it is false, the source stays.
    state_shape: tuple[int, int, int] | None = None  # If it is not the model's own.
    kept: KeptPixels | None = None
    noise_salt: int = 0  # Mixed into each seed.

    @property
    def is_guided(self) -> bool:
        return evaluations_per_step(self.guidance) > 1


class Row(NamedTuple):
    """Never changed in place, so another thread may save or preview it, and a failed step loses nothing."""

    recipe: Recipe
    condition: Condition
    step: int
    x: Tensor
    estimate: Tensor  # The latest x₀.
    history: tuple[Tensor, ...]  # What later steps mix: earlier estimates, or a fitted table's spectra.
    generator: Tensor  # The state of this image's own source of noise.

    @property
    def done(self) -> bool:
        return self.step == len(self.recipe.table)


def begin(
    recipe: Recipe, seeds: Sequence[int], shape: tuple[int, int, int], device: torch.device, noise: Tensor | None = None
) -> list[Row]:
    """`noise` replaces the seeds' first draw; any later noise is still theirs."""
    generator = torch.Generator()
    noises, generators = [], []
    for seed in seeds:
        noises.append(torch.randn(1, *shape, generator=generator.manual_seed(seed ^ recipe.noise_salt)))
        generators.append(generator.get_state())
    x = (torch.cat(noises) if noise is None else noise).to(device, non_blocking=True)
    histories: list[tuple[Tensor, ...]] = [()] * len(seeds)
    if recipe.source is not None:
        # An edit at strength 0 has no steps, and its rows are done as they begin.
        a, s = recipe.table.columns[0, [Column.A, Column.S]].tolist() if len(recipe.table) else (1, 0)
        x = a * recipe.source + s * x
    elif recipe.table.start_scale != 1:
        x = recipe.table.start_scale * x
    elif recipe.table.mixes:
        # Near the top the process is all but Gaussian, so the first stretch needs no network.
        opening = recipe.table.mixes[0]
        spectra = opening.spectrum.of(x)
        x, histories = opening([spectra]), [(spectrum,) for spectrum in spectra]
    return [
        Row(recipe, class_of(seed, recipe.conditions), 0, state, state, history, generator_state)
        for seed, state, history, generator_state in zip(seeds, x, histories, generators, strict=True)
    ]


def _on_host(planes: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one transfer, since each one from a GPU waits for all the work queued before it."""
    return torch.stack(list(planes)).cpu().unbind() if planes and not planes[0].is_cpu else planes


def save_states(rows: Sequence[Row], signature: str) -> list[bytes]:
    """`signature` is that of the network that stepped them."""
    planes = iter(_on_host([plane for row in rows for plane in (row.x, row.estimate, *row.history)]))
    return [
        safetensors.torch.save(
            {
                "position": torch.tensor([STATE_FORMAT, row.step]),
                "planes": torch.stack(list(islice(planes, 2 + len(row.history)))),
                "generator": row.generator,
                "signature": _as_tensor(signature),
            }
        )
        for row in rows
    ]


def restore(state: bytes, start: Row, signature: str) -> Row:
    """Continue `start` from a saved state, or leave it to start again if the state is unusable.

    Steps made in other arithmetic are unusable: the picture would be one that no worker can draw again.
    """
    try:
        tensors = safetensors.torch.load(state)
        version, step = tensors["position"].tolist()
        x, estimate, *history = tensors["planes"].to(start.x.device)
        generator = tensors["generator"]
    except (safetensors.SafetensorError, KeyError, ValueError):
        return start
    if version != STATE_FORMAT or not 0 <= step < len(start.recipe.table):
        return start
    if "signature" in tensors and not torch.equal(tensors["signature"], _as_tensor(signature)):
        return start
    return start._replace(step=step, x=x, estimate=estimate, history=tuple(history), generator=generator)


def _as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)
