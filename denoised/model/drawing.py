"""Draw from a model directly, with no queue: for calibration, training sheets and evaluation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from denoised.model.checkpoint import Checkpoint
from denoised.model.row import Recipe, Row, begin
from denoised.model.step import Denoiser, step
from denoised.model.table import Table
from denoised.model.unet import UNet
from denoised.pictures import png


def start(checkpoint: Checkpoint, table: Table, seeds: Sequence[int], guidance: float | None = None) -> list[Row]:
    """Rows as a request without a label gets them, on the device that the U-Net is on."""
    recipe = Recipe(table, checkpoint.notes.guidance if guidance is None else guidance, checkpoint.null_label or 0)
    labels = [checkpoint.label_for(seed) for seed in seeds]
    return begin(recipe, seeds, labels, checkpoint.shape, checkpoint.unet.conv_in.weight.device)


def finish(network: Denoiser, rows: Sequence[Row], batch: int = 64) -> Tensor:
    """Step rows of one recipe to their end, `batch` at a time, and return the images."""
    images = []
    for first in range(0, len(rows), batch):
        group = rows[first : first + batch]
        while not group[0].done:
            group = step(network, group)
        images += [row.x for row in group]
    return torch.stack(images)


def plain(unet: UNet) -> Denoiser:
    """The U-Net as it is, untuned; gradients pass through it."""

    def evaluate(x: Tensor, conditions: Sequence[tuple[float, int]]) -> Tensor:
        timesteps, labels = zip(*conditions, strict=True)
        return unet(x, unet.condition(x.new_tensor(timesteps), torch.tensor(labels, device=x.device)))

    return evaluate


def sheet(images: Tensor, columns: int | None = None) -> bytes:
    """(N, C, H, W) in −1 to 1, as one PNG."""
    values = np.nan_to_num(images.cpu().numpy()).transpose(0, 2, 3, 1) / 2 + 0.5
    return png.encode(png.sheet(list(png.quantise(values, 8)), columns))
