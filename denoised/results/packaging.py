"""Several of a job's PNGs as one file. Each function takes them one at a time, so that it never holds them all."""

import io
import math
import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from denoised.errors import UserError
from denoised.jobs.job import StoredJob
from denoised.jobs.place import Place
from denoised.pictures import png
from denoised.results.storage import PIECE_BYTES

MAX_GRID_PIXELS = 4096 * 4096
_MEMBER_HEADERS, _END_RECORD = 30 + 46, 22  # Bytes in a zip. Each of a member's two headers also has its name.

Pictures = Iterator[tuple[int, bytes]]


def check_grid_size(width: int, height: int, count: int) -> None:
    pixels = width * height * count
    if count > 1 and pixels > MAX_GRID_PIXELS:
        raise UserError(
            f"a grid of {count} pictures of {width}×{height} is too large: the most is"
            f" {max(MAX_GRID_PIXELS // (width * height), 1)}; download the job's zip instead"
        )


def grid(job: StoredJob, count: int, pictures: Pictures) -> Image.Image:
    _, first = next(pictures)
    picture = png.opened(first)
    check_grid_size(*picture.size, count)
    sheet = Sheet(picture, count, blank=1)
    sheet.paste(0, picture)
    for position, (_, contents) in enumerate(pictures, 1):
        sheet.paste(position, png.opened(contents))
    return png.with_record(sheet.image, png.provenance(first) | {"request": job.request.model_dump()})


class Sheet:
    """Laid out as `png.sheet` does it, but filled in place. `blank` is the brightness of an empty cell."""

    def __init__(self, like: Image.Image, count: int, blank: float) -> None:
        self._columns, self._cell_size = png.columns_for(count), like.size
        rows = math.ceil(count / self._columns)
        pixels = np.atleast_3d(np.asarray(like))
        white = np.iinfo(pixels.dtype).max
        self.image = Image.new(like.mode, (like.width * self._columns, like.height * rows))
        empty, spare = (png.image_of(np.full_like(pixels, level)) for level in (int(white * blank), white))
        for position in range(self._columns * rows):
            self.paste(position, empty if position < count else spare)

    def paste(self, position: int, picture: Image.Image) -> None:
        row, column = divmod(position, self._columns)
        self.image.paste(picture, (column * self._cell_size[0], row * self._cell_size[1]))


def archive(job: StoredJob, pictures: Pictures) -> Iterator[bytes]:
    """A zip in pieces. The same job always gives the same bytes."""
    file, ended = _Outflow(), time.gmtime(job.ended)[:6]
    with zipfile.ZipFile(file, "w") as members:
        for index, picture in pictures:
            member = zipfile.ZipInfo(_member_name(job, index), ended)
            member.external_attr = 0o644 << 16
            members.writestr(member, picture)
            if file.held >= PIECE_BYTES // 2:
                yield file.take()
    yield file.take()


def archive_length(job: StoredJob, places: Mapping[int, Place]) -> int | None:
    """None past 2 GiB, where the headers grow."""
    members = (_MEMBER_HEADERS + 2 * len(_member_name(job, index)) + place.length for index, place in places.items())
    length = sum(members) + _END_RECORD
    return length if length < zipfile.ZIP64_LIMIT else None


def _member_name(job: StoredJob, index: int) -> str:
    return f"{job.seed_of(index)}.png"


class _Outflow(io.BytesIO):
    """A file whose beginning can be taken away.

    zipfile can still seek back to finish each member's header. On a stream it would put the sizes after the member,
    which some readers refuse.
    """

    _taken = 0

    @property
    def held(self) -> int:
        return super().tell()

    def tell(self) -> int:
        return self._taken + super().tell()

    def seek(self, offset: int, *_: Any) -> int:
        return self._taken + super().seek(offset - self._taken)

    def take(self) -> bytes:
        contents = self.getvalue()
        self._taken += len(contents)
        super().seek(0)
        self.truncate()
        return contents
