"""A folder of generated pictures, and the manifest that keeps it to one set of settings."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from denoised.errors import UserError, describe
from denoised.files import write_whole
from denoised.jobs.request import SEEDS, class_of, seed_of
from denoised.pictures import png

MANIFEST = "manifest.json"
CAPTIONS = "metadata.jsonl"  # As Hugging Face's `datasets` reads a folder of pictures.


class Manifest(BaseModel):
    format: Literal[1] = 1
    request: dict[str, Any]  # Resolved, with the fingerprint and precision, and without `n` and `seed`.
    seed: int
    n: int
    class_folders: list[str] = []
    uploads: dict[str, str] = {}  # SHA-256 of an edit's image and mask.
    prompts: list[str] = Field([], exclude_if=lambda prompts: not prompts)  # The pictures take them in turn.

    def settings(self) -> dict[str, Any]:
        return self.request | self.uploads | {"seed": self.seed, "balanced": bool(self.class_folders)}

    def prompt_of(self, seed: int) -> str | None:
        return (
            self.prompts[(seed - self.seed) % SEEDS % len(self.prompts)] if self.prompts else self.request.get("prompt")
        )

    def request_for(self, seed: int, count: int) -> dict[str, Any]:
        """With `prompts`, `count` must be 1."""
        return self.request | {"seed": seed, "n": count} | ({"prompt": self.prompt_of(seed)} if self.prompts else {})


class PictureSet:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def path_of(self, seed: int) -> Path:
        return self.folder / class_of(seed, self.manifest.class_folders or [""]) / f"{seed}.png"

    def write_captions(self) -> None:
        """For the pictures that are there, if they have prompts."""
        if self.manifest.prompt_of(self.manifest.seed) is None:
            return
        paths = sorted(_pictures(self.folder, self.manifest), key=lambda path: int(path.stem))
        rows = ({"file_name": path.name, "text": self.manifest.prompt_of(int(path.stem))} for path in paths)
        write_whole(self.folder / CAPTIONS, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def missing(self, longest: int) -> Iterator[tuple[int, int]]:
        """Runs of seeds that have no file yet, as (first seed, count)."""
        first, count = 0, 0
        for index in range(self.manifest.n):
            seed = seed_of(self.manifest.seed, index)
            absent = not self.path_of(seed).exists()
            if absent:
                first, count = first if count else seed, count + 1
            if count == longest or (count and not absent):
                yield first, count
                count = 0
        if count:
            yield first, count


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError as error:
        raise UserError(
            f"{folder / MANIFEST} is not one of ours ({describe(error):.200}); choose another --out"
        ) from error
    for picture in _pictures(folder, manifest):
        if "precision" in manifest.request:
            break
        with suppress(KeyError, ValueError, OSError):  # It has been saved again, without its record.
            manifest.request["precision"] = png.provenance(picture.read_bytes())["precision"]
    return manifest


def _pictures(folder: Path, manifest: Manifest) -> Iterator[Path]:
    for name in ("", *manifest.class_folders):
        yield from (path for path in (folder / name).glob("*.png") if path.stem.isdecimal())


def open_set(folder: Path, wanted: Manifest) -> PictureSet:
    """Start a set, or go on with the same one; a larger `n` extends it."""
    found = read_manifest(folder)
    if found is None:
        if stranger := next(_pictures(folder, wanted), None):
            raise UserError(f"{stranger} is there with no {MANIFEST} to say how it was made; choose another --out")
    else:
        now = wanted.settings()
        was = {"precision": now["precision"]} | found.settings()  # A set with no pictures may not have one yet.
        if name := next((name for name in sorted(was | now) if was.get(name) != now.get(name)), None):
            raise UserError(
                f"{folder} was made with {name}={was.get(name)!r}, not {now.get(name)!r}; choose another --out"
            )
        for seed in (int(path.stem) for path in _pictures(folder, found)) if found.prompts != wanted.prompts else ():
            if found.prompt_of(seed) != wanted.prompt_of(seed):
                raise UserError(f"{folder / f'{seed}.png'} was drawn from another prompt; choose another --out")
        wanted = wanted.model_copy(update={"class_folders": found.class_folders})  # Classes may have been renamed.
    kept = wanted.model_copy(update={"n": max(wanted.n, found.n if found else 0)})
    write_whole(folder / MANIFEST, kept.model_dump_json(indent=2).encode())
    for draft in folder.rglob(".*.png.*.draft"):  # Left by a run that was killed.
        draft.unlink()
    return PictureSet(folder, wanted)


def read_prompts(path: Path) -> list[str]:
    """One on each line that is not blank."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as that") from error
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} holds no prompts; put one on each line")
    return prompts


def folder_name(label: str) -> str:
    """Any class name as one harmless path component, and different names as different ones."""
    return re.sub(r'[\\/:*?"<>|%\x00-\x1f]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", label) or "%"
