"""Which of a folder's files hold a network's weights."""

from collections.abc import Callable, Mapping
from pathlib import Path

from denoised.errors import UserError
from denoised.model.checkpoints.configs import read_json

DIFFUSERS_STEM = "diffusion_pytorch_model"
_DIFFUSERS_STEMS = {".safetensors": DIFFUSERS_STEM, ".bin": DIFFUSERS_STEM}

Exists = Callable[[Path], bool]


def weights_in(folder: Path, exists: Exists, stems: Mapping[str, str] = _DIFFUSERS_STEMS) -> list[Path]:
    """One file, its shards, or none. Full precision comes before half, and safetensors before pickles."""
    names = (
        stem + ending
        for variant in ("", ".fp16")
        for kind, stem in stems.items()
        for ending in (variant + kind, f"{kind}.index{variant}.json", f"{kind}{variant}.index.json")
    )
    path = next(filter(exists, (folder / name for name in names)), None)
    if path is None or path.suffix != ".json":
        return [path] if path else []
    shards = read_json(path).get("weight_map")
    if not shards or not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise UserError(f"{path.name} does not list files of its own folder under weight_map")
    files = [folder / name for name in sorted(set(shards.values()))]
    if missing := [file.name for file in files if not exists(file)]:
        raise UserError(f"{missing[0]}, which {path.name} lists, is missing")
    return files
