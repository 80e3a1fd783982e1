"""Read and write a model in diffusers' layout."""

import json
import logging
import re
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from pydantic import BaseModel, ValidationError

from denoised.errors import UserError, describe
from denoised.files import write_whole
from denoised.model.checkpoints import hub, weights
from denoised.model.checkpoints.checkpoint import Checkpoint
from denoised.model.checkpoints.metadata import Metadata
from denoised.model.diffusion.schedule import Schedule
from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture

log = logging.getLogger(__name__)

Parsed = TypeVar("Parsed", bound=BaseModel)

SAVED_WEIGHTS = Path("unet", hub.WEIGHT_FILES[0])

# What diffusers' training example writes into the config of `unet_ema/`.
_EMA_SETTINGS = {"decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup"}
_EMA_SETTINGS |= {"inv_gamma", "power"}
# These choose how another library's solver steps; they say nothing of how the model was trained.
_SOLVER_SETTINGS = {"dynamic_thresholding_ratio", "sample_max_value", "tensor_format", "skip_prk_steps"}
_SOLVER_SETTINGS |= {"algorithm_type", "solver_order", "solver_type", "lower_order_final", "euler_at_final"}
_SOLVER_SETTINGS |= {"final_sigmas_type", "lambda_min_clipped", "predict_x0", "disable_corrector", "solver_p"}
_SOLVER_SETTINGS |= {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"}
_SOLVER_SETTINGS |= {"flow_shift", "time_shift_type", "shift_terminal", "sigma_min", "sigma_max"}
_FLOW_MATCHING_SWITCHES = {"use_flow_sigmas", "use_dynamic_shifting"}
_AUTOENCODER_FOLDERS = ("vae", "vqvae")
_SCHEDULERS = {"DDPM", "DDIM", "PNDM", "DPMSolverMultistep", "UniPCMultistep", "Denoised"}


def load(source: str) -> Checkpoint:
    """`source` is a folder, or a Hub id with an optional `@revision`."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise UserError(f"{source} is a file; give the model's folder")
    if not folder.is_dir():
        folder = hub.download(source)
    try:
        return _load_folder(folder.resolve())
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from error


def save(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a diffusers pipeline folder."""
    schedule = checkpoint.schedule
    # Under diffusers' name, another process would load and be sampled as the wrong one.
    scheduler = "DDPMScheduler" if schedule.process == "ddpm" else "DenoisedScheduler"
    ours = {"process", "sigma_min", "sigma_max", "set_alpha_to_one"}
    unused = {name for name in ours if getattr(schedule, name) == Schedule.model_fields[name].default}
    documents = {
        "model_index.json": {
            "_class_name": "DDPMPipeline",
            "scheduler": ["diffusers", scheduler],
            "unet": ["diffusers", "UNet2DModel"],
        },
        "scheduler/scheduler_config.json": {"_class_name": scheduler, **schedule.model_dump(exclude=unused)},
        "unet/config.json": {"_class_name": "UNet2DModel", **checkpoint.unet.config.model_dump()},
        "denoised.json": checkpoint.metadata.model_dump(),
    }
    for name, document in documents.items():
        write_whole(folder / name, json.dumps(document, indent=2).encode())
    save_weights(checkpoint.unet, folder)


def save_weights(unet: UNet, folder: Path) -> None:
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in weights.export(unet).items()}
    write_whole(folder / SAVED_WEIGHTS, safetensors.torch.save(tensors, {"format": "pt"}))


def _load_folder(folder: Path) -> Checkpoint:
    _check_pipeline(folder)
    weights_file = hub.choose_weights(lambda name: (folder / name).exists())
    if weights_file is None:
        raise UserError(f"it holds no {hub.WEIGHT_FILES[0]} or .bin, by itself or in unet/")
    architecture = _read_architecture((folder / weights_file).with_name("config.json"))
    schedule_file = _find_schedule(folder)
    schedule = _read_schedule(schedule_file)
    if weights_file.startswith("unet_ema") or not schedule_file.is_relative_to(folder):
        log.info("using the weights in %s with the schedule in %s", folder / weights_file, schedule_file)
    if schedule.learns_variance != (architecture.out_channels != architecture.in_channels):
        raise UserError(
            f"out_channels={architecture.out_channels} does not fit variance_type={schedule.variance_type!r}"
        )
    metadata_file = folder / "denoised.json"
    metadata = _parse(Metadata, _read_json(metadata_file), metadata_file) if metadata_file.exists() else Metadata()
    if len(metadata.classes or ()) > (architecture.num_class_embeds or 0):
        raise UserError("denoised.json names more classes than num_class_embeds")
    return Checkpoint(weights.read_unet(architecture, folder / weights_file), schedule, metadata, folder)


def _check_pipeline(folder: Path) -> None:
    """A U-Net's own files do not say that it works on latents; only the pipeline around it does."""
    for home in _homes(folder):
        index = _read_json(home / "model_index.json") if (home / "model_index.json").exists() else {}
        parts = {name for name, part in index.items() if isinstance(part, list) and any(part)}
        parts |= {name for name in _AUTOENCODER_FOLDERS if (home / name / "config.json").exists()}
        if foreign := parts - {"unet", "scheduler"}:
            raise UserError(
                f"{home} is a latent or text-conditioned pipeline (it has {', '.join(sorted(foreign))});"
                " only pixel-space U-Nets are served"
            )


def _homes(folder: Path) -> list[Path]:
    """The folder, and the pipeline or training run that it is a part of."""
    is_part = re.fullmatch(r"checkpoint-\d+|unet(_ema)?", folder.name)
    return [folder, *_homes(folder.parent)] if is_part else [folder]


def _read_architecture(path: Path) -> Architecture:
    config = _read_json(path)
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise UserError(f"{kind} is not implemented; only UNet2DModel is")
    return _parse(Architecture, _without(config, _EMA_SETTINGS), path)


def _find_schedule(folder: Path) -> Path:
    for home in _homes(folder):
        for name in hub.SCHEDULE_FILES:
            if (home / name).exists():
                return home / name
    raise UserError("it has no scheduler_config.json; copy in the one that the model was trained with")


def _read_schedule(path: Path) -> Schedule:
    config = _read_json(path)
    kind = str(config.get("_class_name", "DDPMScheduler"))
    if kind.removesuffix("Scheduler") not in _SCHEDULERS:
        raise UserError(f"{kind} is not implemented; save the DDPMScheduler that the model was trained with")
    if "predict_epsilon" in config:  # Early diffusers' spelling of prediction_type.
        config.setdefault("prediction_type", "epsilon" if config.pop("predict_epsilon") else "sample")
    ignored = {name for name in _FLOW_MATCHING_SWITCHES if not config.get(name)}
    ignored |= set() if kind == "DenoisedScheduler" else _SOLVER_SETTINGS
    given = {name: value for name, value in _without(config, ignored).items() if value is not None}
    return _parse(Schedule, given, path)


def _without(config: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in names and not name.startswith("_")}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path.name} is missing or not a JSON object ({error})") from error


def _parse(kind: type[Parsed], settings: dict[str, Any], path: Path) -> Parsed:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{path.name}: {describe(error)}") from error
