"""The U-Net as it is served: the fastest form on this device that agrees with plain fp32."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory, no_room_for_model
from denoised.model.networks import packed
from denoised.model.networks.cpu_form import cpu_form
from denoised.model.networks.deferred import read_deferred
from denoised.model.networks.denoiser import Condition
from denoised.model.networks.fusion import WINOGRAD_FROM_HEIGHT, Tuned, fused
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.text_unet import TextUNet
from denoised.model.runtime import compiler, devices
from denoised.model.runtime.compiled_library import CompileError, Library
from denoised.model.runtime.tiles import CudaGraph, Program, Tiles, keeps_rows_apart, same_bits
from denoised.model.transfers import upload

log = logging.getLogger(__name__)

TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.02}  # Relative L2 distance from plain fp32.
COMPILE_FROM_FLOP = 1e8  # For smaller networks, compiling takes longer than it is likely to save.
KERNELS_FROM_FLOP = 1e10  # For smaller networks, calling them costs more than they save.
LARGE_TILE_UP_TO_FLOP = 1e11  # Beyond this one row amortises its weights, and more only lengthen a step.
TILES_PER_BATCH = 4


class ModelRunner:
    """A `Denoiser` for one U-Net. A row's output never depends on the rest."""

    form: str  # compiled, fused or plain.
    precision: str
    distance: float  # From plain fp32 on the probe, relative.
    signature: str  # A digest of the output on the probe, which changes with the arithmetic.
    rejected: list[str]  # Why each faster form or larger tile is not used.

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, precision: str = "auto", compiled: bool = True
    ) -> None:
        self.checkpoint, self.device, self.rejected = checkpoint, device, []
        self.kernels: Kernels | None = None  # An autoencoder can use them too.
        self._tuned: Tuned | None = None
        self._embedding = lru_cache(maxsize=4096 if checkpoint.unet.has_few_conditions else 0)(self._compute_embedding)
        # A smaller tile might fit, but its kernels may round otherwise: a seed's bytes would depend on free memory.
        with explain_out_of_memory(no_room_for_model(device)):
            devices.prepare(device)
            self._unet = checkpoint.unet.to(device)
            self._choose_form(devices.native_precision(device) if precision == "auto" else precision, compiled)
        if checkpoint.autoencoder and self.form == "compiled" and self.kernels is None:
            self._load_kernels_for_autoencoder()
        if checkpoint.stored_unet:  # Reading and converting it has left much freed memory.
            devices.release_freed_memory(device)

    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        tiles = self._tiles if x.shape[1:] == self.checkpoint.state_shape else self._any_size
        return tiles(x, self._embed(timesteps, conditions))

    @property
    def batch(self) -> int:
        """How many rows are worth stepping together."""
        return self._tiles.batch * (TILES_PER_BATCH if self.device.type == "cuda" else 1)

    @cached_property
    def _any_size(self) -> Tiles:
        """A U-Net that is compiled whole, or in a graph, has the model's own size. Any other goes a row at a time."""
        if self.form == "plain":
            return Tiles({1: self._unet})
        return Tiles({1: self._tuned or fused(self._unet, devices.DTYPES[self.precision])})

    def _compute_embedding(self, timestep: float, condition: Condition) -> Tensor:
        timesteps = upload(np.array([timestep], dtype=np.float32), self.device)
        return self._unet.condition_of(timesteps, [condition])[0]

    def _embed(self, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return torch.stack(list(map(self._embedding, timesteps, conditions)))

    def _probe(self, rows: int) -> tuple[Tensor, Tensor]:
        """Noise at timesteps across the process; the first rows are the same whatever `rows` is."""
        noise = [
            torch.randn(self.checkpoint.state_shape, generator=torch.Generator().manual_seed(i)) for i in range(rows)
        ]
        last = self.checkpoint.schedule.last
        timesteps, conditions = [last // (1 + i % 4) for i in range(rows)], [self._unet.any_condition()] * rows
        return torch.stack(noise).to(self.device), self._embed(timesteps, conditions)

    def _choose_form(self, precision: str, compiled: bool) -> None:
        probe = self._probe(1)
        expected, self.flop = _evaluate_and_count(self._unet, *probe)
        tile = devices.filling_rows(self.device, self.flop, math.prod(self.checkpoint.state_shape[1:]))
        if self.flop < LARGE_TILE_UP_TO_FLOP:
            probe = self._probe(2)
            expected = self._unet(*probe)
        forms: list[tuple[str, str, Callable[[int], dict[int, Program]]]] = [
            ("fused", precision, partial(self._fused, precision)),
            ("plain", "fp32", self._plain),
        ]
        if compiled and self.device.type == "cpu" and (build := self._way_to_compile(precision)):
            forms.insert(0, ("compiled", precision, partial(build, precision)))
        for self.form, self.precision, programs in forms:
            try:
                self._tiles = self._largest_safe_tiles(programs, tile)
            except CompileError as error:
                self._reject(f"the compiled U-Net: {error}")
                continue
            output = self._tiles(*probe)
            self.distance = relative_distance(output, expected)
            if self.distance <= TOLERANCE[self.precision] or self.form == "plain":
                self.signature = hashlib.sha256(output.detach().cpu().numpy().tobytes()).hexdigest()[:12]
                return
            self._reject(f"the {self.form} {precision} U-Net: it is {self.distance:.1%} off fp32")
            del self._tiles  # The next form needs its memory.
            self._tuned = self.kernels = None

    def _load_kernels_for_autoencoder(self) -> None:
        if packed.is_supported(dtype := devices.DTYPES[self.precision]):
            try:
                self.kernels = compiler.kernels(dtype)
            except CompileError as error:
                self._reject(f"the compiled autoencoder: {error}")

    def _reject(self, reason: str) -> None:
        log.warning("not using %s", reason)
        self.rejected.append(reason)

    def _way_to_compile(self, precision: str) -> Callable[[str, int], dict[int, Program]] | None:
        """A library of a whole text U-Net would hold gigabytes of weights, and serve one size."""
        if not isinstance(self._unet, TextUNet):
            return self._compiled if self.flop >= COMPILE_FROM_FLOP else None
        is_worth_it = self.flop >= KERNELS_FROM_FLOP and packed.is_supported(devices.DTYPES[precision])
        return self._with_kernels if is_worth_it else None

    def _plain(self, rows: int) -> dict[int, Program]:
        read_deferred(self._unet)
        return {rows: self._unet}

    def _fused(self, precision: str, rows: int) -> dict[int, Program]:
        # Every tile size and picture size shares one copy of the weights.
        self._tuned = tuned = self._tuned or fused(self._unet, devices.DTYPES[precision])
        if self.device.type == "cpu":
            return {rows: tuned}
        return {size: CudaGraph(tuned, *self._probe(size)) for size in {rows, 1}}

    def _with_kernels(self, precision: str, rows: int) -> dict[int, Program]:
        unet, dtype = self._unet, devices.DTYPES[precision]
        assert isinstance(unet, TextUNet)
        small_blocks, exact_scores = unet.small_blocks(WINOGRAD_FROM_HEIGHT), bool(unet.text_config.upcast_attention)
        self.kernels = compiler.kernels(dtype)
        self._tuned = cpu_form(unet, dtype, self.kernels, small_blocks, exact_scores)
        return {rows: self._tuned}

    def _compiled(self, precision: str, rows: int) -> dict[int, Program]:
        sizes = [rows, TILES_PER_BATCH] if rows == 1 and self.flop < LARGE_TILE_UP_TO_FLOP else [rows]
        return dict(compiler.libraries(self.checkpoint, devices.DTYPES[precision], sizes))

    def _largest_safe_tiles(self, build: Callable[[int], dict[int, Program]], tile: int) -> Tiles:
        """Halve the base tile until a row's bits depend neither on its position nor on its neighbours."""
        while True:
            programs = build(tile)
            if tile == 1 or keeps_rows_apart(programs[tile], *self._probe(tile)):
                return self._keep_bit_equal(programs, tile)
            self._reject(f"tiles of {tile} in the {self.form} U-Net: a row's bits depend on its position or neighbours")
            del programs  # The next size needs their memory.
            tile //= 2

    def _keep_bit_equal(self, programs: dict[int, Program], tile: int) -> Tiles:
        """Use further tile sizes, and lanes, only where they give the very bits of the base tile."""
        base = Tiles({tile: programs[tile]})
        can_use_lanes = isinstance(programs[tile], Library)  # In Python, lanes would queue for the GIL.
        lanes = torch.get_num_threads() if can_use_lanes else 1
        if len(programs) == 1 and lanes == 1:
            return base
        x, condition = self._probe(max(programs) * min(lanes, 2))
        expected = base(x, condition)

        def is_bit_equal(size: int, lanes: int = 1) -> bool:
            alone = Tiles({size: programs[size]})
            output = alone.in_lanes(lanes, x, condition) if lanes > 1 else alone(x, condition)
            return same_bits(output, expected)

        equal = {size: programs[size] for size in programs if size == tile or is_bit_equal(size)}
        return Tiles(equal, lanes if lanes > 1 and all(is_bit_equal(size, lanes) for size in equal) else 1)


def relative_distance(output: Tensor, expected: Tensor) -> float:
    return float((output - expected).norm() / expected.norm().clamp_min(1e-6))


def _evaluate_and_count(unet: nn.Module, x: Tensor, condition: Tensor) -> tuple[Tensor, float]:
    """Its output, and the arithmetic of its convolutions."""
    counts: list[int] = []

    def count(conv: nn.Conv2d, _: object, output: Tensor) -> None:
        counts.append(2 * conv.in_channels * math.prod(conv.kernel_size) * output.numel())

    hooks = [module.register_forward_hook(count) for module in unet.modules() if isinstance(module, nn.Conv2d)]
    output = unet(x, condition)
    for hook in hooks:
        hook.remove()
    return output, sum(counts)
