"""One model's whole way from a request to pixels: encode the condition, denoise, decode.

The worker's engine calls these stages a step at a time. Everything else calls `draw` or `trajectory`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from denoised.jobs.request import FITTED, ResolvedRequest, evaluations_per_step
from denoised.model.checkpoints import Checkpoint
from denoised.model.codec import Codec, Decoded, PixelCodec
from denoised.model.latent_codec import LatentCodec
from denoised.model.memory_errors import explain_out_of_memory, no_room_for_model
from denoised.model.networks.denoiser import Denoiser, plain
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.text_unet import TextUNet
from denoised.model.prompting import Prompter
from denoised.model.runtime.devices import float_precision
from denoised.model.sampling.first_version import first_sampler_sets
from denoised.model.sampling.planes import PlanePool, places_by_pool
from denoised.model.sampling.row import KeptPixels, Recipe, Row, begin, states_of
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.step import step
from denoised.model.sampling.table import Table
from denoised.pictures import png

Progress = Callable[[int], object]  # Told how many rows have just taken a step.


@dataclass(frozen=True, eq=False)
class Pipeline:
    checkpoint: Checkpoint
    denoiser: Denoiser
    samplers: SamplerSet
    batch: int  # How many evaluations are worth making in one call.
    precision: str = "fp32"
    signature: str = ""  # Of the denoiser's arithmetic.
    kernels: Kernels | None = None  # For an autoencoder on a CPU.

    @classmethod
    def untuned(cls, checkpoint: Checkpoint, batch: int = 64) -> Pipeline:
        """Around the plain network and with no calibration, so that it costs nothing to make."""
        return cls(checkpoint, plain(checkpoint.unet), SamplerSet(checkpoint), batch)

    @property
    def device(self) -> torch.device:
        return self.checkpoint.device

    @cached_property
    def codec(self) -> Codec:
        checkpoint = self.checkpoint
        pixels = PixelCodec(checkpoint.shape, checkpoint.metadata.bit_depth, self.device)
        if checkpoint.autoencoder is None:
            return pixels
        return LatentCodec(
            checkpoint.autoencoder,
            checkpoint.state_shape,
            pixels,
            float_precision(self.precision, self.device),
            self.kernels,
            blurs_previews=checkpoint.safety_checker is not None,
        )

    @property
    def has_costly_codec(self) -> bool:
        return self.checkpoint.autoencoder is not None

    @cached_property
    def samplers_by_fingerprint(self) -> dict[str, SamplerSet]:
        """The current version, then the earlier ones."""
        return {each.fingerprint: each for each in (self.samplers, *first_sampler_sets(self.samplers))}

    @cached_property
    def _prompter(self) -> Prompter | None:
        unet, encoder = self.checkpoint.unet, self.checkpoint.text_encoder
        return Prompter(unet, encoder.to(self.device), self.codec) if encoder and isinstance(unet, TextUNet) else None

    def warm_up(self) -> None:
        """Make now what the first job would wait for."""
        with explain_out_of_memory(no_room_for_model(self.device)):
            _ = self.codec, self._prompter
            if checker := self.checkpoint.safety_checker:
                checker.to(self.device)

    def prepare(self, request: ResolvedRequest, inputs: Mapping[str, bytes]) -> Recipe:
        """`inputs` are an edit's PNGs. Raises ValueError, KeyError or OSError if the request is not for this model."""
        samplers = self.samplers_by_fingerprint[request.fingerprint]
        source = None if request.strength is None else png.decode(inputs["source"])
        mask = png.decode(inputs["mask"]) if request.repaint else None
        recipe = self._conditioned(
            Recipe(_table(samplers, request), guidance=request.guidance_scale), request, source, mask
        )
        if source is None:
            return recipe
        return replace(
            recipe,
            source=self.codec.encode(source[None])[0],
            repaint=None if mask is None else self.codec.encode_mask(mask),
            kept=None if self.codec.is_lossless else _kept_pixels(source, mask, request),
            noise_salt=samplers.noise_salt(source),
        )

    def _conditioned(
        self, recipe: Recipe, request: ResolvedRequest, source: np.ndarray | None, mask: np.ndarray | None
    ) -> Recipe:
        checkpoint, stride = self.checkpoint, self.checkpoint.stride
        channels, own_height, own_width = checkpoint.shape
        width, height = request.size(own_width, own_height)
        state_shape = (checkpoint.state_shape[0], height // stride, width // stride)
        if self._prompter:
            texts = (request.prompt or "", request.negative_prompt)
            wanted, avoided = self._prompter.prompts(*texts, recipe.is_guided, (channels, height, width), source, mask)
            return replace(recipe, conditions=[wanted], unconditional=avoided, state_shape=state_shape)
        label = request.label_index(checkpoint.classes)
        if label is not None and label >= len(checkpoint.classes):
            raise ValueError(f"there is no class {label}")
        by_class = self.recipe(recipe.table, recipe.guidance, None if label is None else [label])
        return replace(by_class, state_shape=state_shape)

    def recipe(self, table: Table, guidance: float | None = None, labels: Sequence[int] | None = None) -> Recipe:
        """By default with the model's own guidance, and each of its classes in turn or an empty prompt."""
        recipe = Recipe(table, guidance=self.checkpoint.metadata.guidance if guidance is None else guidance)
        if self._prompter:
            wanted, avoided = self._prompter.prompts("", None, recipe.is_guided, self.checkpoint.shape)
            return replace(recipe, conditions=[wanted], unconditional=avoided)
        conditions = labels or range(max(len(self.checkpoint.classes), 1))
        return replace(recipe, conditions=conditions, unconditional=self.checkpoint.null_label or 0)

    def state_shape(self, recipe: Recipe) -> tuple[int, int, int]:
        return recipe.state_shape or self.codec.state_shape

    def begin(self, recipe: Recipe, seeds: Sequence[int], noise: Tensor | None = None) -> list[Row]:
        """In a pool of their own."""
        return begin(recipe, seeds, PlanePool(self.state_shape(recipe), self.device), noise)

    def step(self, rows: Sequence[Row]) -> list[Row]:
        """One step for each row, of whatever recipe, in one call of the denoiser for each pool."""
        stepped = list(rows)
        for places in places_by_pool([row.x for row in rows]):
            for place, row in zip(places, step(self.denoiser, [rows[place] for place in places]), strict=True):
                stepped[place] = row
        return stepped

    def withholds(self, pixels: np.ndarray) -> bool:
        """Whether the model's safety checker, if it has one, objects to this picture."""
        checker = self.checkpoint.safety_checker
        return checker is not None and checker.to(self.device).withholds(pixels)

    def trajectory(self, rows: Sequence[Row], progress: Progress | None = None) -> Iterator[list[Row]]:
        """Rows of one recipe after each of their steps. They may be more than a batch."""
        while not rows[0].done:
            rows = self.step_all(rows, progress)
            yield rows

    def step_all(self, rows: Sequence[Row], progress: Progress | None = None) -> list[Row]:
        """One step for each row, a batch at a time."""
        stepped, size = [], self._rows_per_batch(rows[0].recipe)
        for first in range(0, len(rows), size):
            batch = self.step(rows[first : first + size])
            stepped += batch
            if progress:
                progress(len(batch))
        return stepped

    def denoise(
        self, recipe: Recipe, seeds: Sequence[int], noise: Tensor | None = None, progress: Progress | None = None
    ) -> Iterator[Tensor]:
        """The finished states, a batch at a time, so that memory does not grow with the number of seeds."""
        size = self._rows_per_batch(recipe)
        for first in range(0, len(seeds), size):
            batch = slice(first, first + size)
            rows = self.begin(recipe, seeds[batch], None if noise is None else noise[batch])
            for stepped in self.trajectory(rows, progress):
                rows = stepped
            yield states_of(rows)

    def decode(self, states: Tensor, recipe: Recipe) -> Decoded:
        return with_kept_pixels(self.codec.decode(states).result(), [recipe] * len(states))

    def draw(
        self, recipe: Recipe, seeds: Sequence[int], noise: Tensor | None = None, progress: Progress | None = None
    ) -> Decoded:
        batches = [self.decode(states, recipe) for states in self.denoise(recipe, seeds, noise, progress)]
        finite = [flag for batch in batches for flag in batch.finite]
        return Decoded(np.concatenate([batch.pixels for batch in batches]), finite)

    def _rows_per_batch(self, recipe: Recipe) -> int:
        return max(self.batch // evaluations_per_step(recipe.guidance), 1)


def with_kept_pixels(decoded: Decoded, recipes: Sequence[Recipe]) -> Decoded:
    for pixels, recipe in zip(decoded.pixels, recipes, strict=True):
        if recipe.kept:
            np.copyto(pixels, recipe.kept.pixels, where=recipe.kept.where)
    return decoded


def _kept_pixels(source: np.ndarray, mask: np.ndarray | None, request: ResolvedRequest) -> KeptPixels | None:
    if request.noise_levels == 0:
        return KeptPixels(source, np.ones_like(source[..., :1], dtype=bool))
    return None if mask is None else KeptPixels(source, mask == 0)


def _table(samplers: SamplerSet, request: ResolvedRequest) -> Table:
    if request.sampler != FITTED:
        allowed = samplers.step_ranges[request.sampler]
        if not allowed.min <= request.steps <= allowed.max:
            raise ValueError(f"steps={request.steps} is out of range")
    return samplers.table(
        request.sampler,
        request.noise_levels,
        eta=request.eta or 0.0,
        strength=request.strength,
        visits=request.resample or 1,
        guided=evaluations_per_step(request.guidance_scale) > 1,
        fitted_id=request.table,
    )


def explain_not_finite(index: int, seed: int) -> str:
    return (
        f"the network gave NaN or infinity for image {index} (seed {seed});"
        " if it keeps doing so, serve the model with DENOISED_PRECISION=fp32"
    )
