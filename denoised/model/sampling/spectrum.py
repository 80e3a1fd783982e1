"""Mix images with a weight for each band of frequency, for brightness and for colour apart."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from denoised.model.runtime.tiles import first_rows, keeps_rows_apart

OFFSET_FREQUENCIES = 3  # The constant term is a 3×3 spectrum: the layout that all pictures share.
_TILE_PIXELS = 16 * 32 * 32
_BAND_EDGES = (0.5, 1.5, 2.5, 4, 6, 9, 13, 19, 27, 54, 108)  # In half cycles across the picture.


class Spectrum:
    """An orthonormal cosine transform over channels, rows and columns."""

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        self._channels, self._rows, self._columns = (_cosines(size).to(device) for size in shape)
        channels, height, width = shape
        radius = torch.hypot(torch.arange(float(height))[:, None], torch.arange(float(width)))
        ring = torch.bucketize(radius, torch.tensor(_BAND_EDGES))
        is_colour = (torch.arange(channels) > 0)[:, None, None]
        self.band = (ring + is_colour * (ring.max() + 1)).to(device)  # (C, H, W)
        self.bands = int(self.band.max()) + 1
        self._tile = max(_TILE_PIXELS // max(height * width, 32 * 32), 1)
        probe = torch.randn(self._tile, *shape, generator=torch.Generator().manual_seed(0)).to(device)
        if not keeps_rows_apart(lambda x, _: self.images(self.of(x)), probe, probe):
            self._tile = 1

    def of(self, images: Tensor) -> Tensor:
        return _transform(images, self._tile, self._channels, self._rows, self._columns)

    def images(self, spectra: Tensor) -> Tensor:
        return _transform(spectra, self._tile, self._channels.T, self._rows.T, self._columns.T)


class BandMix:
    """`gains` (terms, bands) weigh the starting noise and each estimate of x₀ so far, oldest first."""

    def __init__(self, spectrum: Spectrum, gains: Tensor, offset: Tensor) -> None:
        self.spectrum, self.gains, self.offset = spectrum, gains, offset
        self._dense_gains = gains.to(spectrum.band.device)[:, spectrum.band]
        self._dense_offset = torch.zeros_like(self._dense_gains[0])
        self._dense_offset[:, :OFFSET_FREQUENCIES, :OFFSET_FREQUENCIES] = offset

    def __call__(self, terms: Sequence[Tensor]) -> Tensor:
        """Spectra (N, C, H, W) in, images out."""
        total = self._dense_offset
        for gain, term in zip(self._dense_gains, terms, strict=True):
            total = (gain * term).add_(total)
        return self.spectrum.images(total)


spectrum_of = cache(Spectrum)


def _cosines(size: int) -> Tensor:
    ranks = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * ranks[:, None] * (ranks + 0.5))
    return (basis / basis.norm(dim=1, keepdim=True)).float()


def _transform(x: Tensor, size: int, channels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """In tiles of a fixed size, like the network, so that a row's bits do not depend on the batch."""
    tiles = [(rows @ (first_rows(size, tile) @ columns.T)).flatten(2) for tile in x.split(size)]
    # One channel's transform is the identity, and on CUDA a product of that shape would need a C compiler.
    if len(channels) > 1:
        tiles = [channels @ tile for tile in tiles]
    return torch.cat(tiles)[: len(x)].view_as(x)
