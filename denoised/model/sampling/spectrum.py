"""Mix images with a weight for each band of frequency, for brightness and for colour apart."""

import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from denoised.model.runtime.tiles import first_rows, joined, keeps_rows_apart
from denoised.model.transfers import upload

OFFSET_FREQUENCIES = 3  # The constant term is a 3×3 spectrum: the layout that all pictures share.
_TILE_PIXELS = {"cpu": 16 * 32 * 32, "cuda": 128 * 32 * 32}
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
        self._tile = max(_TILE_PIXELS[device.type] // max(height * width, 32 * 32), 1)
        probe = torch.randn(self._tile, *shape, generator=torch.Generator().manual_seed(0)).to(device)
        if not keeps_rows_apart(lambda x, _: self.images(self.of(x)), probe, probe):
            self._tile = 1

    def of(self, images: Tensor) -> Tensor:
        return _transform(images, self._tile, self._channels, self._rows, self._columns)

    def images(self, spectra: Tensor) -> Tensor:
        return _transform(spectra, self._tile, self._channels.T, self._rows.T, self._columns.T)

    def band_sums(self, values: Tensor) -> Tensor:
        """(C, H, W, ...) -> (bands, ...)."""
        return values.new_zeros(self.bands, *values.shape[3:]).index_add_(0, self.band.flatten(), values.flatten(0, 2))


class BandMix:
    """`gains` (terms, bands) weigh the starting noise and each estimate of x₀ so far, oldest first."""

    def __init__(self, spectrum: Spectrum, gains: Tensor, offset: Tensor) -> None:
        self.spectrum, self.gains, self.offset = spectrum, gains, offset

    @cached_property
    def planes(self) -> Tensor:
        """(1 + terms, C, H, W): the offset, and each term's gain, at every frequency."""
        band = self.spectrum.band
        planes = torch.zeros(1 + len(self.gains), *band.shape, device=band.device)
        planes[0, :, :OFFSET_FREQUENCIES, :OFFSET_FREQUENCIES] = self.offset.to(band.device)
        planes[1:] = self.gains.to(band.device)[:, band]
        return planes

    def __call__(self, terms: Sequence[Tensor]) -> Tensor:
        """Spectra (N, C, H, W) in, images out."""
        offset, *gains = self.planes
        return _mixed(self.spectrum, offset, [gain * term for gain, term in zip(gains, terms, strict=True)])


class StackedMixes:
    """A table's mixes, for rows that each take a different one. Mix number k has k + 1 terms."""

    def __init__(self, mixes: Sequence[BandMix]) -> None:
        self.spectrum, planes = mixes[0].spectrum, [mix.planes for mix in mixes]
        self._planes = torch.cat([torch.zeros_like(planes[0][:1]), *planes])
        # For each mix, the places of its offset, its newest term's gain, and the earlier ones'. Place 0 is no gain.
        self._places, first = np.zeros((len(mixes), 1 + len(mixes)), dtype=np.int64), 1
        for places, own in zip(self._places, planes, strict=True):
            offset, *earlier, newest = range(first, first := first + len(own))
            places[: len(own)] = offset, newest, *earlier

    def __call__(self, numbers: list[int], earlier: Tensor, newest: Tensor) -> Tensor:
        """Each row's mix of its spectra, `earlier` (terms, N, C, H, W) and `newest` (N, C, H, W)."""
        depth = max(numbers)
        places = self._places[numbers[:1] if min(numbers) == depth else numbers, : 2 + depth].T
        planes = self._planes.index_select(0, upload(places.flatten(), newest.device)).unflatten(0, places.shape)
        return _mixed(self.spectrum, planes[0], [*(planes[2:] * earlier[:depth]), planes[1] * newest])


def _mixed(spectrum: Spectrum, offset: Tensor, weighted_terms: list[Tensor]) -> Tensor:
    total = offset + weighted_terms[0]
    for term in weighted_terms[1:]:
        total += term
    return spectrum.images(total)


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
    return joined(tiles)[: len(x)].view_as(x)
