"""What a folder in diffusers' layout holds, judged by its small files, so that no weights are fetched in vain."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from denoised.errors import UserError
from denoised.model.checkpoints.configs import parse, read_json
from denoised.model.checkpoints.metadata import Metadata
from denoised.model.checkpoints.schedulers import read_schedule
from denoised.model.diffusion.schedule import Schedule
from denoised.model.networks.autoencoder_config import AutoencoderArchitecture, KLArchitecture, VQArchitecture
from denoised.model.networks.unet_config import Architecture

WEIGHTS_STEM = "diffusion_pytorch_model"
SCHEDULE_FILES = ["scheduler/scheduler_config.json", "scheduler_config.json"]
_UNET_FOLDERS = ["unet_ema/", "unet/", ""]  # EMA weights before plain ones.
_AUTOENCODER_PARTS = ["vqvae", "vae"]
_NETWORK_FOLDERS = [*_UNET_FOLDERS, *(f"{part}/" for part in _AUTOENCODER_PARTS)]

# Patterns for all that `describe` reads, and the calibration.
SMALL_FILES = [*SCHEDULE_FILES, "model_index.json", "denoised.json", "calibration.json"]
SMALL_FILES += [folder + name for folder in _NETWORK_FOLDERS for name in ("config.json", f"{WEIGHTS_STEM}.*.json")]

# Full precision before half, and safetensors before pickles. A sharded file is known by its index.
_WEIGHT_FILES = [
    f"{WEIGHTS_STEM}{ending}"
    for variant in ("", ".fp16")
    for kind in (".safetensors", ".bin")
    for ending in (variant + kind, f"{kind}.index{variant}.json", f"{kind}{variant}.index.json")
]
# What diffusers' training example writes into the config of `unet_ema/`.
_EMA_SETTINGS = {"decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma", "power"}
_AUTOENCODERS: dict[str, type[AutoencoderArchitecture]] = {"AutoencoderKL": KLArchitecture, "VQModel": VQArchitecture}
_SERVED_PARTS = {"unet", "scheduler", "mel", *_AUTOENCODER_PARTS}  # `mel` turns a picture into sound afterwards.

Exists = Callable[[Path], bool]


class Layout(NamedTuple):
    unet: Architecture
    unet_files: list[Path]
    autoencoder: AutoencoderArchitecture | None
    autoencoder_files: list[Path]
    schedule: Schedule
    schedule_file: Path
    metadata: Metadata


def describe(folder: Path, exists: Exists = Path.exists) -> Layout:
    """`exists` is asked about weights, which may still be on the Hub. Raises UserError for what cannot be served."""
    autoencoder_folder = _check_pipeline(folder)
    _check_kind(folder)
    unet_files = next(filter(None, (_weights_in(folder / name, exists) for name in _UNET_FOLDERS)), None)
    if not unet_files:
        raise UserError(f"it holds no {WEIGHTS_STEM}.safetensors or .bin, by itself or in unet/")
    schedule_file = _find_schedule(folder)
    schedule = read_schedule(schedule_file, is_latent=autoencoder_folder is not None)
    unet = _read_unet(unet_files[0].with_name("config.json"), schedule)
    autoencoder, autoencoder_files = None, list[Path]()
    if autoencoder_folder:
        autoencoder = _read_autoencoder(autoencoder_folder / "config.json", unet)
        if not (autoencoder_files := _weights_in(autoencoder_folder, exists)):
            raise UserError(f"it works on latents, and {autoencoder_folder} holds no weights to decode them with")
    return Layout(unet, unet_files, autoencoder, autoencoder_files, schedule, schedule_file, _metadata(folder, unet))


def _homes(folder: Path) -> list[Path]:
    """The folder, and the pipeline or training run that it is a part of."""
    is_part = re.fullmatch(r"checkpoint-\d+|unet(_ema)?", folder.name)
    return [folder, *_homes(folder.parent)] if is_part else [folder]


def _check_pipeline(folder: Path) -> Path | None:
    """Returns the autoencoder's folder. A U-Net's own files do not say that it works on latents; its pipeline does."""
    for home in _homes(folder):
        index = read_json(home / "model_index.json") if (home / "model_index.json").exists() else {}
        parts = {name: part[-1] for name, part in index.items() if isinstance(part, list) and any(part)}
        if "transformer" in parts:
            raise UserError(f"it draws with a transformer, {parts['transformer']}, and only U-Nets are served")
        if any(name.startswith("tokenizer") for name in parts):
            raise UserError("it takes a text prompt, which is not implemented")
        if foreign := parts.keys() - _SERVED_PARTS:
            raise UserError(f"its pipeline has parts that are not implemented: {', '.join(sorted(foreign))}")
        for part in _AUTOENCODER_PARTS:
            if part in parts or (home / part / "config.json").exists():
                return home / part
    return None


def _check_kind(folder: Path) -> None:
    configs = (folder / name / "config.json" for name in _UNET_FOLDERS)
    config = next((read_json(path) for path in configs if path.exists()), {})
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise UserError(f"its network is a {kind}, and only UNet2DModel is implemented")


def _weights_in(folder: Path, exists: Exists) -> list[Path]:
    path = next(filter(exists, (folder / name for name in _WEIGHT_FILES)), None)
    if path is None or path.suffix != ".json":
        return [path] if path else []
    shards = read_json(path).get("weight_map")
    if not shards or not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise UserError(f"{path.name} does not list files of its own folder under weight_map")
    files = [folder / name for name in sorted(set(shards.values()))]
    if missing := [file.name for file in files if not exists(file)]:
        raise UserError(f"{missing[0]}, which {path.name} lists, is missing")
    return files


def _find_schedule(folder: Path) -> Path:
    for home in _homes(folder):
        for name in SCHEDULE_FILES:
            if (home / name).exists():
                return home / name
    raise UserError("it has no scheduler_config.json; copy in the one that the model was trained with")


def _read_unet(path: Path, schedule: Schedule) -> Architecture:
    config = read_json(path)
    if config.get("sample_size") is None:
        raise UserError(
            f'{path.name} does not say what size it draws; put the size that it was trained on in "sample_size"'
        )
    unet = parse(Architecture, config, path, _EMA_SETTINGS)
    if schedule.learns_variance != (unet.out_channels != unet.in_channels):
        raise UserError(f"out_channels={unet.out_channels} does not fit variance_type={schedule.variance_type!r}")
    if schedule.score_network != unet.is_score_network:
        raise UserError(
            "an NCSN++ network and a ScoreSdeVeScheduler are implemented only together, and it has just one"
        )
    return unet


def _read_autoencoder(path: Path, unet: Architecture) -> AutoencoderArchitecture:
    config = read_json(path)
    kind = str(config.get("_class_name"))
    if kind not in _AUTOENCODERS:
        raise UserError(f"it works on the latents of a {kind}, and only {' and '.join(_AUTOENCODERS)} are implemented")
    autoencoder = parse(_AUTOENCODERS[kind], config, path)
    if autoencoder.state_channels != unet.in_channels:
        raise UserError(f"its {kind} has latents of {autoencoder.state_channels} channels, not {unet.in_channels}")
    return autoencoder


def _metadata(folder: Path, unet: Architecture) -> Metadata:
    path = folder / "denoised.json"
    metadata = parse(Metadata, read_json(path), path) if path.exists() else Metadata()
    if len(metadata.classes or ()) > (unet.num_class_embeds or 0):
        raise UserError("denoised.json names more classes than num_class_embeds")
    return metadata
