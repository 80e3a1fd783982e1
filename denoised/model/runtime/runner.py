"""The U-Net as it is served: the fastest form on this device that agrees with plain fp32."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor, nn

from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory, no_room_for_model
from denoised.model.networks import int8, packed
from denoised.model.networks.cpu_form import cpu_form
from denoised.model.networks.deferred import read_deferred
from denoised.model.networks.denoiser import Condition, columns_of
from denoised.model.networks.fusion import WINOGRAD_FROM_HEIGHT, Tuned, fused
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.text_unet import TextUNet
from denoised.model.runtime import compiler, cuda_graphs, devices, jit
from denoised.model.runtime.compiled_library import CompileError, Library
from denoised.model.runtime.tiles import Program, Tiles, keeps_rows_apart, same_bits

log = logging.getLogger(__name__)

TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.02, "int8": 0.08}  # Relative L2 distance from plain fp32.
COMPILE_FROM_FLOP = 1e8  # For smaller networks, compiling takes longer than it is likely to save.
KERNELS_FROM_FLOP = 1e10  # For smaller networks, calling them costs more than they save.
LARGE_TILE_UP_TO_FLOP = 1e11  # Beyond this one row amortises its weights, and more only lengthen a step.
TILES_PER_BATCH = 4
GUIDED_ROWS = 2  # A large network's tile is no larger, so that a lone guided picture needs no padding.
CACHED_CONDITION_BYTES = 256 * 2**20  # Ten thousand of the default architecture's; two thousand with a tuned table.


Build = Callable[[int], dict[int, Program]]  # From the base tile to a program for each size of tile.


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
        unet = checkpoint.unet
        cached = (
            CACHED_CONDITION_BYTES // (4 * (unet.time_columns + unet.norm_columns)) if unet.has_few_conditions else 0
        )
        self._embedding = lru_cache(cached)(lambda timestep, condition: columns_of(unet, [timestep], [condition])[0])
        self._float_precision = devices.float_precision(precision, device)
        self._dtype = devices.DTYPES[self._float_precision]
        # A smaller tile might fit, but its kernels may round otherwise: a seed's bytes would depend on free memory.
        with explain_out_of_memory(no_room_for_model(device)):
            devices.prepare(device)
            self._unet = unet.to(device)
            self._choose_form(precision, compiled)
        if checkpoint.autoencoder and self.form == "compiled" and device.type == "cpu" and self.kernels is None:
            self._load_kernels_for_autoencoder()
        if checkpoint.stored_unet:  # Reading and converting it has left much freed memory.
            devices.release_freed_memory(device)

    def __call__(self, x: Tensor, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        tiles = self._tiles if x.shape[1:] == self.checkpoint.state_shape else self._any_size
        return tiles(x, self._embed(timesteps, conditions))

    @property
    def batch(self) -> int:
        """How many rows are worth stepping together. A GPU's may fill several graphs, and share the step's launches."""
        return self._tile * TILES_PER_BATCH if self.device.type == "cuda" else self._tiles.batch

    @cached_property
    def _any_size(self) -> Tiles:
        """A U-Net that is compiled whole, or in a graph, has the model's own size. Any other goes a row at a time."""
        if self.form == "plain":
            return Tiles({1: self._unet})
        return Tiles({1: self._tuned or fused(self._unet, self._dtype)})

    def _embed(self, timesteps: Sequence[float], conditions: Sequence[Condition]) -> Tensor:
        return torch.stack(list(map(self._embedding, timesteps, conditions, strict=True)))

    def _probe(self, rows: int) -> tuple[Tensor, Tensor]:
        """Noise at timesteps across the process; the first rows are the same whatever `rows` is."""
        noise = [
            torch.randn(self.checkpoint.state_shape, generator=torch.Generator().manual_seed(i)) for i in range(rows)
        ]
        last = self.checkpoint.schedule.last
        timesteps, conditions = [last // (1 + i % 4) for i in range(rows)], [self._unet.any_condition()] * rows
        return torch.stack(noise).to(self.device), self._embed(timesteps, conditions)

    def _filling_rows(self) -> int:
        return devices.filling_rows(self.device, self.flop, math.prod(self.checkpoint.state_shape[1:]))

    def _choose_form(self, precision: str, compiled: bool) -> None:
        probe = self._probe(1)
        expected, self.flop = _evaluate_and_count(self._unet, *probe)
        tile = self._filling_rows()
        if self.flop < LARGE_TILE_UP_TO_FLOP:
            probe = self._probe(2)
            expected = self._unet(*probe)
        else:
            tile = min(tile, GUIDED_ROWS)
        forms = self._forms(precision == "int8", compiled)
        for self.form, self.precision, build in forms:
            self._tuned = self.kernels = None  # The next form needs their memory.
            try:
                tiles = self._largest_safe_tiles(build, tile)
            except CompileError as error:
                self._reject(f"the compiled {self.precision} U-Net: {error}")
                continue
            output = tiles(*probe)
            self.distance = relative_distance(output, expected)
            if self.distance <= TOLERANCE[self.precision] or self.form == "plain":
                self._tiles = tiles
                self.signature = hashlib.sha256(output.detach().cpu().numpy().tobytes()).hexdigest()[:12]
                return
            self._reject(f"the {self.form} {self.precision} U-Net: it is {self.distance:.1%} off fp32")
            del tiles

    def _forms(self, wants_int8: bool, may_compile: bool) -> Iterator[tuple[str, str, Build]]:
        """Each one's name, precision and maker, the fastest first."""
        build = self._way_to_compile() if may_compile else None
        if wants_int8 and build == self._compiled and int8.is_supported():
            yield "compiled", "int8", partial(self._compiled, in_int8=True)
        elif wants_int8:
            self._reject("int8: it needs a CPU with VNNI or AMX, compiling, and a large enough model without a prompt")
        if build:
            yield "compiled", self._float_precision, build
        yield "fused", self._float_precision, self._fused
        yield "plain", "fp32", self._plain

    def _load_kernels_for_autoencoder(self) -> None:
        if packed.is_supported(self._dtype):
            try:
                self.kernels = compiler.kernels(self._dtype)
            except CompileError as error:
                self._reject(f"the compiled autoencoder: {error}")

    def _reject(self, reason: str) -> None:
        log.warning("not using %s", reason)
        self.rejected.append(reason)

    def _way_to_compile(self) -> Build | None:
        is_worth_it = self.flop >= COMPILE_FROM_FLOP
        if self.device.type == "cuda":
            return self._compiled_graphs if is_worth_it and compiler.can_compile_in_process(self.device) else None
        if not isinstance(self._unet, TextUNet):
            return self._compiled if is_worth_it else None
        # A library of a whole text U-Net would hold gigabytes of weights, and serve one size.
        return self._with_kernels if self.flop >= KERNELS_FROM_FLOP and packed.is_supported(self._dtype) else None

    def _plain(self, rows: int) -> dict[int, Program]:
        read_deferred(self._unet)
        return {rows: self._unet}

    def _fused(self, rows: int) -> dict[int, Program]:
        # Every tile size and picture size shares one copy of the weights.
        self._tuned = self._tuned or fused(self._unet, self._dtype)
        return {rows: self._tuned} if self.device.type == "cpu" else self._graphs(self._tuned, rows)

    def _compiled_graphs(self, rows: int) -> dict[int, Program]:
        log.warning("compiling for this GPU: some minutes the first time (DENOISED_COMPILE=false skips it)")
        self._tuned = self._tuned or fused(self._unet, self._dtype)
        program = jit.compiled(jit.with_folded_norms(self._tuned, self._unet), self.device)
        with jit.explain_compile_errors():  # Compiled code may also do what a graph cannot capture.
            return self._graphs(program, rows)

    def _graphs(self, program: Program, rows: int) -> dict[int, Program]:
        side_by_side = TILES_PER_BATCH if self.flop < LARGE_TILE_UP_TO_FLOP else self._filling_rows() // rows
        return cuda_graphs.graphs(program, rows, *self._probe(rows * min(side_by_side, TILES_PER_BATCH)))

    def _with_kernels(self, rows: int) -> dict[int, Program]:
        unet = self._unet
        assert isinstance(unet, TextUNet)
        small_blocks, exact_scores = unet.small_blocks(WINOGRAD_FROM_HEIGHT), bool(unet.text_config.upcast_attention)
        self.kernels = compiler.kernels(self._dtype)
        self._tuned = cpu_form(unet, self._dtype, self.kernels, small_blocks, exact_scores)
        return {rows: self._tuned}

    def _compiled(self, rows: int, in_int8: bool = False) -> dict[int, Program]:
        sizes = [rows, TILES_PER_BATCH] if rows == 1 and self.flop < LARGE_TILE_UP_TO_FLOP else [rows]
        return dict(compiler.libraries(self.checkpoint, self._dtype, sizes, in_int8))

    def _largest_safe_tiles(self, build: Build, tile: int) -> Tiles:
        """Halve the base tile until a row's bits depend neither on its position nor on its neighbours."""
        while True:
            programs = build(tile)
            if tile == 1 or keeps_rows_apart(programs[tile], *self._probe(tile)):
                self._tile = tile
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
        unequal = sorted(programs.keys() - equal.keys())
        if unequal and self.device.type == "cuda":
            self._reject(f"graphs of {unequal} rows: tiles give other bits side by side than alone")
        elif unequal:
            log.info("not using tiles of %s rows, which round otherwise than those of %d", unequal, tile)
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
