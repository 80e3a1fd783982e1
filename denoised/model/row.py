"""One image on its way from noise: everything that it takes to go on, here or in another process."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from denoised.model.table import Column, Table

STATE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Recipe:
    """What the images of one request share."""

    table: Table
    guidance: float = 1.0
    null_label: int = 0
    source: Tensor | None = None  # An edit's picture, (C, H, W) in −1 to 1.
    repaint: Tensor | None = None  # (1, H, W); where it is false, the source stays.
    noise_salt: int = 0  # Mixed into each seed.

    @property
    def evaluations(self) -> int:
        """Network rows that one step of one image takes."""
        return 1 if self.guidance == 1 else 2


class Row(NamedTuple):
    """Never changed in place, so another thread may save or preview it, and a failed step loses nothing."""

    recipe: Recipe
    label: int
    step: int
    x: Tensor
    estimate: Tensor  # The latest x₀.
    history: tuple[Tensor, ...]  # What later steps mix: earlier estimates, or a fitted table's spectra.
    generator: Tensor  # The state of this image's own source of noise.

    @property
    def done(self) -> bool:
        return self.step == len(self.recipe.table)


def begin(
    recipe: Recipe,
    seeds: Sequence[int],
    labels: Sequence[int],
    shape: tuple[int, int, int],
    device: torch.device,
) -> list[Row]:
    generator = torch.Generator()
    noises, states = [], []
    for seed in seeds:
        noises.append(torch.randn(1, *shape, generator=generator.manual_seed(seed ^ recipe.noise_salt)))
        states.append(generator.get_state())
    x = torch.cat(noises).to(device, non_blocking=True)
    histories: list[tuple[Tensor, ...]] = [()] * len(seeds)
    if recipe.source is not None:
        a, s = recipe.table.columns[0, [Column.A, Column.S]].tolist()
        x = a * recipe.source + s * x
    elif recipe.table.mixes:
        # Near the top the process is all but Gaussian, so the first stretch needs no network.
        opening = recipe.table.mixes[0]
        spectra = opening.spectrum.of(x)
        x, histories = opening([spectra]), [(spectrum,) for spectrum in spectra]
    return [
        Row(recipe, label, 0, image, image, history, state)
        for label, image, history, state in zip(labels, x, histories, states, strict=True)
    ]


def on_host(planes: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one transfer, since each one from a GPU waits for all the work queued before it."""
    return torch.stack(list(planes)).cpu().unbind() if planes and not planes[0].is_cpu else planes


def freeze(rows: Sequence[Row], signature: str) -> list[bytes]:
    """`signature` is that of the network that stepped them."""
    planes = iter(on_host([plane for row in rows for plane in (row.x, row.estimate, *row.history)]))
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


def thaw(state: bytes, start: Row, signature: str) -> Row:
    """Continue `start` from a frozen state, or leave it to start again if the state is unusable.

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
