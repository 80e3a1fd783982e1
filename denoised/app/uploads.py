"""An edit's multipart form, with its pictures decoded away from the event loop."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, NamedTuple

from fastapi import Request
from starlette.datastructures import UploadFile

from denoised.errors import UserError
from denoised.jobs import edit_inputs
from denoised.jobs.card import Card
from denoised.jobs.options import EditSubmission
from denoised.jobs.request import Repaint

# Threads of their own, so that large photos neither hold up other requests nor pile up in memory.
_DECODERS = ThreadPoolExecutor(2, "decoder")


class Files(NamedTuple):
    image: BinaryIO
    mask: BinaryIO | None

    def digest(self) -> str:
        return "".join(hashlib.file_digest(file, "sha256").hexdigest() for file in self if file)  # type: ignore[call-overload]


def form_schema() -> dict[str, Any]:
    schema = EditSubmission.model_json_schema()
    file = {"type": "string", "format": "binary"}
    properties = {"image": file, "mask": file, **schema["properties"]}
    return {"type": "object", "properties": properties, "required": ["image"], "additionalProperties": False}


@asynccontextmanager
async def form_of(request: Request) -> AsyncIterator[tuple[dict[str, object], Files]]:
    """The request's fields, image and mask. A browser sends what was left blank as empty, which is unset."""
    async with request.form(max_files=4, max_fields=50) as form:
        given = [(name, value) for name, value in form.multi_items() if value != ""]
        given = [(name, v) for name, v in given if not isinstance(v, UploadFile) or v.size or v.filename]
        fields: dict[str, object] = dict(given)
        if len(fields) < len(given):
            raise UserError("a field of the form is given twice; an edit takes one image and one mask")
        image, mask = fields.pop("image", None), fields.pop("mask", None)
        if not isinstance(image, UploadFile) or not isinstance(mask, UploadFile | None):
            raise UserError(
                "the form needs a file named image, and may have one named mask, as in `curl -F image=@photo.png`"
            )
        yield fields, Files(image.file, mask.file if mask else None)


async def prepare(files: Files, repaint: Repaint | None, card: Card) -> tuple[dict[str, bytes], Repaint | None]:
    """The files to store with the job, and which part of the mask they take to be repainted."""
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, edit_inputs.prepare, *files, repaint, card)
