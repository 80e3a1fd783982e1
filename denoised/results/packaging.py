"""Several of a job's PNGs as one file."""

import io
import zipfile
from collections.abc import Sequence

import numpy as np

from denoised.jobs.job import StoredJob
from denoised.pictures import png


def grid(job: StoredJob, pictures: dict[int, bytes]) -> bytes:
    record = png.provenance(next(iter(pictures.values()))) | {"request": job.request}
    return png.encode(png.sheet([png.decode(picture) for picture in pictures.values()]), record)


def archive(job: StoredJob, pictures: dict[int, bytes]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as members:
        for index, picture in pictures.items():
            members.writestr(f"{job.seed_of(index)}.png", picture)
    return file.getvalue()


def preview(pictures: Sequence[bytes | None], blank: np.ndarray) -> bytes:
    """`blank` stands for each image that has not started."""
    return png.encode(png.sheet([png.decode(picture) if picture else blank for picture in pictures]))
