"""Between pictures and the states that are denoised."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from denoised.model.transfers import Download
from denoised.pictures import png


class Decoded(NamedTuple):
    pixels: np.ndarray  # (N, H, W, C)
    finite: list[bool]  # False where a state held NaN or infinity, so that its pixels mean nothing.


class Decoding(NamedTuple):
    """Pictures on their way from the device."""

    download: Download
    bit_depth: int

    def result(self) -> Decoded:
        values = self.download.result()
        return Decoded(to_pixels(values, self.bit_depth), np.isfinite(values).all(axis=(1, 2, 3)).tolist())


class Codec(Protocol):
    @property
    def is_lossless(self) -> bool:
        """Whether decoding gives back exactly the pixels that were encoded."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """(channels, height, width)."""

    def encode(self, pixels: np.ndarray) -> Tensor:
        """(N, H, W, C) pixels as states on the device."""

    def encode_mask(self, mask: np.ndarray) -> Tensor:
        """(H, W, 1) pixels as true where they are not 0, in a shape that broadcasts over one state."""

    def decode(self, states: Tensor) -> Decoding:
        """It does not wait for the device."""

    def preview(self, states: Tensor) -> np.ndarray:
        """Rough pixels, cheap enough to make outside the engine."""


@dataclass(frozen=True)
class PixelCodec:
    """A state is the picture itself, from −1 to 1."""

    state_shape: tuple[int, int, int]
    bit_depth: int
    device: torch.device
    is_lossless = True

    def encode(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(png.signed_planes(pixels)).to(self.device)

    def encode_mask(self, mask: np.ndarray) -> Tensor:
        return torch.from_numpy(mask > 0).permute(2, 0, 1).to(self.device)

    def decode(self, states: Tensor) -> Decoding:
        return Decoding(Download(states), self.bit_depth)

    def preview(self, states: Tensor) -> np.ndarray:
        return self.decode(states).result().pixels


def to_pixels(planes: np.ndarray, bit_depth: int = 8) -> np.ndarray:
    """(N, C, H, W) from −1 to 1 as (N, H, W, C) pixels. NaN becomes grey."""
    pixels = png.quantise(np.nan_to_num(planes) / 2 + 0.5, bit_depth)
    return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1))


def sheet(images: Tensor, columns: int | None = None) -> bytes:
    """(N, C, H, W) from −1 to 1, as one 8-bit PNG."""
    return png.encode(png.sheet(list(to_pixels(images.cpu().numpy())), columns))
