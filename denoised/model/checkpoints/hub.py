"""Which of a repository's files make up a model, and fetching only those."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import errors

from denoised.errors import UserError
from denoised.files import cache_dir, write_whole

log = logging.getLogger(__name__)

WEIGHT_FILES = [f"diffusion_pytorch_model{v}.{kind}" for v in ("", ".fp16") for kind in ("safetensors", "bin")]
SCHEDULE_FILES = ["scheduler/scheduler_config.json", "scheduler_config.json"]
_SMALL_FILES = [*SCHEDULE_FILES, "model_index.json", "denoised.json", "calibration.json"]


def choose_weights(exists: Callable[[str], bool]) -> str | None:
    """EMA weights before plain ones, full precision before half, safetensors before pickles."""
    names = (folder + file for folder in ("unet_ema/", "unet/", "") for file in WEIGHT_FILES)
    return next(filter(exists, names), None)


def download(source: str) -> Path:
    """Return the snapshot of `owner/name[@revision]`. Once it has been fetched whole, the network is not asked."""
    repository, _, named_revision = source.partition("@")
    revision = named_revision or None
    receipt = cache_dir() / "downloads" / quote(source, safe="")
    try:
        snapshot = _cached(repository, revision)
        if snapshot and receipt.exists() and receipt.read_text() == str(snapshot):
            return snapshot
        try:
            snapshot = _fetch(repository, revision)
        except Exception as error:
            if snapshot is None:
                raise
            # Another library filled the cache, and may have left out files that only denoised reads.
            log.warning("using the cached %s as it is, since the Hub cannot be asked: %.100s", source, error)
            return snapshot
        with suppress(OSError):
            write_whole(receipt, str(snapshot).encode())
        return snapshot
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
    def find(name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        return Path(path) if isinstance(path, str) else None

    weights = choose_weights(lambda name: find(name) is not None)
    if weights is None or (path := find(weights)) is None or not any(map(find, SCHEDULE_FILES)):
        return None
    return path.parents[weights.count("/")]


def _fetch(repository: str, revision: str | None) -> Path:
    offered = set(huggingface_hub.list_repo_files(repository, revision=revision))
    weights = choose_weights(offered.__contains__)
    wanted = [*_SMALL_FILES, weights, Path(weights).with_name("config.json").as_posix()] if weights else _SMALL_FILES
    return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
