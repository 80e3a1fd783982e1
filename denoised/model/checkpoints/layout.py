"""What a folder in diffusers' layout holds, judged by its small files, so that no weights are fetched in vain."""

import re
from pathlib import Path
from typing import NamedTuple

from denoised.errors import UserError
from denoised.model.checkpoints import text_parts
from denoised.model.checkpoints.configs import Config, parse, read_json
from denoised.model.checkpoints.metadata import Metadata
from denoised.model.checkpoints.schedulers import as_text_pipelines_run_it, read_schedule
from denoised.model.checkpoints.text_parts import TextLayout
from denoised.model.checkpoints.weight_files import DIFFUSERS_STEM, Exists, weights_in
from denoised.model.diffusion.schedule import Schedule
from denoised.model.networks.autoencoder_config import AutoencoderArchitecture, KLArchitecture, VQArchitecture
from denoised.model.networks.text_unet_config import TextArchitecture
from denoised.model.networks.unet_config import Architecture

SCHEDULE_FILES = ["scheduler/scheduler_config.json", "scheduler_config.json"]
_UNET_FOLDERS = ["unet_ema/", "unet/", ""]  # EMA weights before plain ones.
_AUTOENCODER_PARTS = ["vqvae", "vae"]
_NETWORK_FOLDERS = [*_UNET_FOLDERS, *(f"{part}/" for part in _AUTOENCODER_PARTS)]

# Patterns for all that `describe` reads, the tokenizers and the calibration.
SMALL_FILES = [*SCHEDULE_FILES, "model_index.json", "denoised.json", "calibration.json", *text_parts.SMALL_FILES]
SMALL_FILES += [folder + name for folder in _NETWORK_FOLDERS for name in ("config.json", f"{DIFFUSERS_STEM}.*.json")]

# What diffusers' training example writes into the config of `unet_ema/`.
_EMA_SETTINGS = {"decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma", "power"}
_AUTOENCODERS: dict[str, type[AutoencoderArchitecture]] = {"AutoencoderKL": KLArchitecture, "VQModel": VQArchitecture}
_SERVED_PARTS = {"unet", "scheduler", "mel", *_AUTOENCODER_PARTS}  # `mel` turns a picture into sound afterwards.
_SERVED_PARTS |= text_parts.PARTS | text_parts.UNUSED_PARTS


class Layout(NamedTuple):
    unet: Architecture | TextArchitecture
    unet_files: list[Path]
    autoencoder: AutoencoderArchitecture | None
    autoencoder_files: list[Path]
    text: TextLayout | None
    schedule: Schedule
    schedule_file: Path
    metadata: Metadata

    @property
    def weight_files(self) -> list[Path]:
        return [*self.unet_files, *self.autoencoder_files, *(self.text.files if self.text else [])]


class _Pipeline(NamedTuple):
    home: Path
    index_file: Config
    parts: dict[str, str]  # The class of each.
    autoencoder_folder: Path | None

    @property
    def takes_text(self) -> bool:
        return bool(self.parts.keys() & text_parts.PARTS)


def describe(folder: Path, options: Config, exists: Exists = Path.exists) -> Layout:
    """`exists` is asked about weights, which may still be on the Hub. Raises UserError for what cannot be served.

    `options` take the place of keys in denoised.json.
    """
    pipeline = _find_pipeline(folder)
    _check_kind(folder, pipeline)
    unet_files = next(filter(None, (weights_in(folder / name, exists) for name in _UNET_FOLDERS)), None)
    if not unet_files:
        raise UserError(f"it holds no {DIFFUSERS_STEM}.safetensors or .bin, by itself or in unet/")
    schedule_file = _find_schedule(folder)
    schedule = read_schedule(schedule_file, is_latent=pipeline.autoencoder_folder is not None)
    unet = _read_unet(unet_files[0].with_name("config.json"), schedule, pipeline)
    if isinstance(unet, TextArchitecture):
        schedule = as_text_pipelines_run_it(schedule, schedule_file, bool(unet.addition_embed_type))
    metadata = _metadata(pipeline.home, unet, schedule, options)
    autoencoder, autoencoder_files, text = None, list[Path](), None
    if pipeline.autoencoder_folder:
        autoencoder = _read_autoencoder(pipeline.autoencoder_folder / "config.json", _trunk(unet))
        if not (autoencoder_files := weights_in(pipeline.autoencoder_folder, exists)):
            raise UserError(f"it works on latents, and {pipeline.autoencoder_folder} holds no weights to decode them")
    if isinstance(unet, TextArchitecture):
        text = text_parts.describe(pipeline.home, pipeline.index_file, pipeline.parts, metadata.safety_checker, exists)
        if (len(text.encoder_files) == 2) != bool(unet.addition_embed_type):
            raise UserError("two text encoders and a U-Net that is told sizes are implemented only together, as SDXL")
    return Layout(unet, unet_files, autoencoder, autoencoder_files, text, schedule, schedule_file, metadata)


def _homes(folder: Path) -> list[Path]:
    """The folder, and the pipeline or training run that it is a part of."""
    is_part = re.fullmatch(r"checkpoint-\d+|unet(_ema)?", folder.name)
    return [folder, *_homes(folder.parent)] if is_part else [folder]


def _find_pipeline(folder: Path) -> _Pipeline:
    """A U-Net's own files do not say that it works on latents; only the pipeline around it does."""
    for home in _homes(folder):
        index = read_json(home / "model_index.json") if (home / "model_index.json").exists() else {}
        parts = {name: str(part[-1]) for name, part in index.items() if isinstance(part, list) and any(part)}
        if "transformer" in parts:
            raise UserError(f"it draws with a transformer, {parts['transformer']}, and only U-Nets are served")
        if foreign := parts.keys() - _SERVED_PARTS:
            raise UserError(f"its pipeline has parts that are not implemented: {', '.join(sorted(foreign))}")
        found = (home / part for part in _AUTOENCODER_PARTS if part in parts or (home / part / "config.json").exists())
        pipeline = _Pipeline(home, index, parts, next(found, None))
        if pipeline.autoencoder_folder:
            return pipeline
        if pipeline.takes_text:
            raise UserError("it takes a text prompt and draws pixels directly, which is not implemented")
    return _Pipeline(folder, {}, {}, None)


def _check_kind(folder: Path, pipeline: _Pipeline) -> None:
    wanted = "UNet2DConditionModel" if pipeline.takes_text else "UNet2DModel"
    configs = (folder / name / "config.json" for name in _UNET_FOLDERS)
    kind = next((read_json(path) for path in configs if path.exists()), {}).get("_class_name", wanted)
    if kind == "UNet2DConditionModel" != wanted:
        raise UserError(f"its {kind} needs the rest of its pipeline: model_index.json, a text encoder and a vae")
    if kind != wanted:
        raise UserError(f"its network is a {kind}, and only {wanted} is implemented in such a pipeline")


def _find_schedule(folder: Path) -> Path:
    for home in _homes(folder):
        for name in SCHEDULE_FILES:
            if (home / name).exists():
                return home / name
    raise UserError("it has no scheduler_config.json; copy in the one that the model was trained with")


def _read_unet(path: Path, schedule: Schedule, pipeline: _Pipeline) -> Architecture | TextArchitecture:
    config = read_json(path)
    if config.get("sample_size") is None:
        raise UserError(
            f'{path.name} does not say what size it draws; put the size that it was trained on in "sample_size"'
        )
    if pipeline.takes_text and re.match(r"0\.[0-8]\.", str(config.get("_diffusers_version"))):
        config["sample_size"] = 64 if config["sample_size"] == 32 else config["sample_size"]  # As diffusers mends it.
    kind: type[Architecture | TextArchitecture] = TextArchitecture if pipeline.takes_text else Architecture
    whole = parse(kind, config, path, _EMA_SETTINGS)
    unet = _trunk(whole)
    if schedule.learns_variance != (unet.out_channels != unet.in_channels):
        raise UserError(f"out_channels={unet.out_channels} does not fit variance_type={schedule.variance_type!r}")
    if schedule.score_network != unet.is_score_network:
        raise UserError(
            "an NCSN++ network and a ScoreSdeVeScheduler are implemented only together, and it has just one"
        )
    return whole


def _trunk(unet: Architecture | TextArchitecture) -> Architecture:
    return unet.trunk() if isinstance(unet, TextArchitecture) else unet


def _read_autoencoder(path: Path, unet: Architecture) -> AutoencoderArchitecture:
    config = read_json(path)
    kind = str(config.get("_class_name"))
    if kind not in _AUTOENCODERS:
        raise UserError(f"it works on the latents of a {kind}, and only {' and '.join(_AUTOENCODERS)} are implemented")
    autoencoder = parse(_AUTOENCODERS[kind], config, path)
    if autoencoder.state_channels != unet.in_channels:
        raise UserError(f"its {kind} has latents of {autoencoder.state_channels} channels, not {unet.in_channels}")
    return autoencoder


def _metadata(folder: Path, unet: Architecture | TextArchitecture, schedule: Schedule, options: Config) -> Metadata:
    path, defaults = folder / "denoised.json", Config()
    if isinstance(unet, TextArchitecture):
        # Few-step models are trained on the trailing timesteps, which `euler` keeps. The guidance is diffusers'.
        sampler = "euler" if schedule.timestep_spacing == "trailing" else "dpmpp"
        defaults = {"sampler": sampler, "guidance": 5.0 if unet.addition_embed_type else 7.5}
    stored = defaults | (read_json(path) if path.exists() else {})
    parse(Metadata, stored, path)
    metadata = parse(Metadata, stored | options, Path("the options after its name"))
    if len(metadata.classes or ()) > (unet.num_class_embeds or 0):
        raise UserError("denoised.json names more classes than num_class_embeds")
    return metadata
