"""Which of a repository's files make up a model, and fetching only those."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from denoised.errors import UserError

WEIGHT_FILES = [f"diffusion_pytorch_model{v}.{kind}" for v in ("", ".fp16") for kind in ("safetensors", "bin")]
SCHEDULE_FILES = ["scheduler/scheduler_config.json", "scheduler_config.json"]
_SMALL_FILES = [*SCHEDULE_FILES, "model_index.json", "denoised.json", "calibration.json"]


def choose_weights(exists: Callable[[str], bool]) -> str | None:
    """EMA weights before plain ones, full precision before half, safetensors before pickles."""
    names = (folder + file for folder in ("unet_ema/", "unet/", "") for file in WEIGHT_FILES)
    return next(filter(exists, names), None)


def download(source: str) -> Path:
    """Return the cached snapshot of `owner/name[@revision]`. The network is asked only if there is none."""
    repository, _, named_revision = source.partition("@")
    revision = named_revision or None
    try:
        return _cached(repository, revision) or _fetch(repository, revision)
    except errors.HFValidationError as error:
        raise UserError(f"{source} is neither a folder nor a Hub id such as google/ddpm-cifar10-32") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision}") from error
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"{source} is not a folder here, and the Hub answered {error.response.status_code} for it;"
            " check the name and, if the model is private or gated, set HF_TOKEN"
        ) from error
    except Exception as error:  # The Hub's HTTP client has its own family of errors.
        raise UserError(f"cannot download {source}: {error}; check the network or give a folder") from error


def _cached(repository: str, revision: str | None) -> Path | None:
    """The weights come last in a download, so with them and a schedule the snapshot is whole."""

    def find(name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        return Path(path) if isinstance(path, str) else None

    weights = choose_weights(lambda name: find(name) is not None)
    if weights is None or (path := find(weights)) is None or not any(map(find, SCHEDULE_FILES)):
        return None
    return path.parents[weights.count("/")]


def _fetch(repository: str, revision: str | None) -> Path:
    offered = set(huggingface_hub.list_repo_files(repository, revision=revision))
    wanted = [name for name in _SMALL_FILES if name in offered]
    index = "model_index.json"
    if weights := choose_weights(offered.__contains__):
        wanted += [Path(weights).with_name("config.json").as_posix(), weights]
    for name in wanted or [index]:
        path = Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    return path.parents[name.count("/")]
