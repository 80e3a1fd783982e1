"""A job's images as they stand, on one small sheet."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from PIL import Image

from denoised.jobs.card import Card
from denoised.jobs.job import StoredJob
from denoised.jobs.place import Place
from denoised.pictures import png
from denoised.results.packaging import Pictures, Sheet

JOBS_REMEMBERED = 8


@lru_cache(JOBS_REMEMBERED)
def _finished_cells(job_id: str) -> dict[int, Image.Image]:
    """Kept between calls, since a page asks again and again, and large pictures are slow to decode."""
    return {}


class Preview:
    def __init__(self, job: StoredJob, card: Card | None, estimates: Mapping[int, bytes]) -> None:
        """Without a card, there must be an estimate or a finished image to give the size."""
        self._count, self._card, self._estimates = len(job.ready), card, estimates
        self._finished = _finished_cells(job.id)

    def lacking(self, places: Mapping[int, Place]) -> dict[int, Place]:
        """The finished images that `draw` must be given."""
        return {index: place for index, place in places.items() if index not in self._finished}

    def draw(self, pictures: Pictures) -> bytes:
        for index, picture in pictures:
            self._finished[index] = png.shrunk_for_preview(png.opened(picture), self._count)
        cells: dict[int, Image.Image] = {index: png.opened(estimate) for index, estimate in self._estimates.items()}
        cells |= self._finished
        sheet = Sheet(next(iter(cells.values()), None) or self._blank_cell(), self._count, blank=0.5)
        for index, cell in cells.items():
            sheet.paste(index, cell)
        return png.file_of(sheet.image)

    def _blank_cell(self) -> Image.Image:
        assert self._card is not None
        width, height = png.preview_size(self._card.width, self._card.height, self._count)
        return png.image_of(png.quantise(np.zeros((height, width, self._card.channels)), self._card.bit_depth))
