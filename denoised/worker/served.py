"""A loaded model: its engine, and how an order becomes rows and rows become PNGs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from denoised.jobs.request import Order
from denoised.jobs.shift import Claim, Offer
from denoised.model.first_version import first_repertoires
from denoised.model.repertoire import Repertoire, general_samplers
from denoised.model.row import Recipe, Row, begin, thaw
from denoised.model.step import Denoiser
from denoised.pictures import png
from denoised.worker.cards import card_of
from denoised.worker.engine import Engine
from denoised.worker.task import Task


class ServedModel:
    def __init__(
        self, name: str, repertoire: Repertoire, network: Denoiser, batch: int, precision: str, signature: str
    ) -> None:
        self._checkpoint, self._device = repertoire.checkpoint, repertoire.device
        self.precision, self.signature = precision, signature
        earlier = first_repertoires(repertoire)
        self._repertoires = {each.fingerprint: each for each in (repertoire, *earlier)}
        self.cards = [
            card_of(name, each).model_copy(update={"precisions": [precision]}) for each in (repertoire, *earlier)
        ]
        self.card = self.cards[0]
        self.card.earlier_fingerprints = [each.fingerprint for each in earlier]
        self.engine = Engine(network, batch)

    @property
    def offer(self) -> Offer:
        return Offer(self.cards, self.precision, self.engine.rate)

    def task(self, claim: Claim, order: Order) -> Task:
        """Raises ValueError or KeyError if the order does not fit this model."""
        recipe, checkpoint = self._recipe(claim, order), self._checkpoint
        label = order.label_index(checkpoint.classes)
        if label is not None and label >= len(checkpoint.classes):
            raise ValueError(f"there is no class {label}")

        def begin_rows(indices: Sequence[int]) -> list[Row]:
            seeds = [order.seed_of(index) for index in indices]
            labels = [checkpoint.label_for(seed) if label is None else label for seed in seeds]
            rows = begin(recipe, seeds, labels, checkpoint.shape, self._device)
            states = map(claim.state, indices)
            return [thaw(state, row, self.signature) if state else row for row, state in zip(rows, states, strict=True)]

        missing = [index for index, ready in enumerate(claim.ready) if ready == "0"]
        if order.levels:
            return Task(claim.queue, recipe, missing, begin_rows)
        task = Task(claim.queue, recipe, [], begin_rows)  # At strength 0 the result is the input itself.
        task.finished.extend((index, recipe.source) for index in missing if recipe.source is not None)
        return task

    def pictures(self, images: Mapping[int, Tensor], order: Order) -> Iterator[tuple[int, bytes | None]]:
        """A PNG for each index, or None where the network gave NaN or infinity."""
        request = order.model_dump(exclude={"precision"}) | {"n": 1}
        made_by = {"precision": self.precision, "device": self._device.type}
        for index, pixels, finite in zip(images, *self._pixels(list(images.values())), strict=True):
            provenance = {"request": request | {"seed": order.seed_of(index)}, **made_by}
            yield index, png.encode(pixels, provenance) if finite else None

    def previews(self, estimates: Sequence[Tensor]) -> list[bytes]:
        return [png.encode(pixels) for pixels in self._pixels(estimates)[0]]

    def _pixels(self, images: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """All at once, since every array operation hands the GIL to the engine and waits to get it back."""
        values = torch.stack(list(images)).cpu().numpy()
        pixels = png.quantise(np.nan_to_num(values) / 2 + 0.5, self.card.bit_depth).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(pixels), np.isfinite(values).all(axis=(1, 2, 3))

    def _recipe(self, claim: Claim, order: Order) -> Recipe:
        repertoire = self._repertoires[order.fingerprint]
        if order.sampler != "fitted":
            allowed = general_samplers(self._checkpoint.schedule)[order.sampler]
            if not allowed.fewest <= order.steps <= allowed.most:
                raise ValueError(f"steps={order.steps} is out of range")
        table = repertoire.table(
            order.sampler,
            order.levels or 1,
            order.eta or 0.0,
            order.strength,
            order.resample or 1,
            order.guidance_scale != 1,
            order.table,
        )
        recipe = Recipe(table, order.guidance_scale, self._checkpoint.null_label or 0)
        if order.strength is None:
            return recipe
        pixels = png.decode(claim.scratch["source"])
        return replace(
            recipe,
            source=self._planes(pixels) / (2**self.card.bit_depth - 1) * 2 - 1,
            repaint=self._planes(png.decode(claim.scratch["mask"])) > 0 if order.repaint else None,
            noise_salt=repertoire.noise_salt(pixels),
        )

    def _planes(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1).to(self._device)
