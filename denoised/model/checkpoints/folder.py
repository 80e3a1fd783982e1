"""Read and write a model in diffusers' layout."""

import json
import logging
from pathlib import Path

import safetensors.torch
import torch

from denoised.errors import UserError
from denoised.files import write_whole
from denoised.model.checkpoints import hub, layout, schedulers, text_parts, weights
from denoised.model.checkpoints.checkpoint import Checkpoint
from denoised.model.checkpoints.layout import Layout
from denoised.model.checkpoints.weight_files import DIFFUSERS_STEM
from denoised.model.checkpoints.weights import StoredTensors
from denoised.model.networks.autoencoder import Autoencoder
from denoised.model.networks.score_unet import ScoreUNet
from denoised.model.networks.text_unet import TextUNet
from denoised.model.networks.text_unet_config import TextArchitecture
from denoised.model.networks.unet import UNet
from denoised.settings import split_options

log = logging.getLogger(__name__)

SAVED_WEIGHTS = Path("unet", f"{DIFFUSERS_STEM}.safetensors")


def load(source: str) -> Checkpoint:
    """`source` is a folder, or a Hub id with an optional `@revision`, and then any options, such as `?steps=4`."""
    source, options = split_options(source)
    folder = Path(source).expanduser()
    if folder.is_file():
        raise UserError(f"{source} is a file; give the model's folder")
    try:
        return _load_folder((folder if folder.is_dir() else hub.download(source, options)).resolve(), options)
    except hub.DownloadError:
        raise
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from error


def save(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a diffusers pipeline folder, with no autoencoder."""
    scheduler = schedulers.config_of(checkpoint.schedule)
    documents = {
        "model_index.json": {
            "_class_name": "DDPMPipeline",
            "scheduler": ["diffusers", scheduler["_class_name"]],
            "unet": ["diffusers", "UNet2DModel"],
        },
        "scheduler/scheduler_config.json": scheduler,
        "unet/config.json": {"_class_name": "UNet2DModel", **checkpoint.unet.config.model_dump()},
        "denoised.json": checkpoint.metadata.model_dump(),
    }
    for name, document in documents.items():
        write_whole(folder / name, json.dumps(document, indent=2).encode())
    save_weights(checkpoint.unet, folder)


def save_weights(unet: UNet, folder: Path) -> None:
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in weights.export(unet).items()}
    write_whole(folder / SAVED_WEIGHTS, safetensors.torch.save(tensors, {"format": "pt"}))


def _load_folder(folder: Path, options: dict[str, str]) -> Checkpoint:
    found = layout.describe(folder, options)
    weights_folder = found.unet_files[0].parent
    if weights_folder.name == "unet_ema" or not found.schedule_file.is_relative_to(folder):
        log.info("using the weights in %s with the schedule in %s", weights_folder, found.schedule_file)
    with torch.device("meta"):
        unet = _empty_unet(found)
        autoencoder = Autoencoder(found.autoencoder) if found.autoencoder else None
    stored = StoredTensors(found.unet_files)
    deferred = unet.layers_of_forward() if isinstance(unet, TextUNet) else []
    weights.fill(unet, stored, deferred)
    if autoencoder:
        weights.fill(autoencoder, StoredTensors(found.autoencoder_files))
    encoder, checker = (
        (text_parts.read_encoder(found.text), text_parts.read_checker(found.text)) if found.text else (None, None)
    )
    return Checkpoint(
        unet, found.schedule, found.metadata, folder, autoencoder, encoder, checker, stored if deferred else None
    )


def _empty_unet(found: Layout) -> UNet:
    if isinstance(found.unet, TextArchitecture):
        assert found.text is not None
        return TextUNet(found.unet, found.text.tokens)
    if not found.unet.is_score_network:
        return UNet(found.unet)
    schedule = found.schedule
    return ScoreUNet(found.unet, schedule.sigma_min, schedule.sigma_max, schedule.last)
