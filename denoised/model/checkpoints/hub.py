"""Fetch only those of a repository's files that make up a model, and its weights only if it can be served."""

import logging
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import errors

from denoised.errors import UserError
from denoised.files import cache_dir, write_whole
from denoised.model.checkpoints import layout
from denoised.model.checkpoints.configs import Config

log = logging.getLogger(__name__)


class DownloadError(UserError):
    """Its message names the source."""


def download(source: str, options: Config) -> Path:
    """Return the snapshot of `owner/name[@revision]`. Once it has been fetched whole, the network is not asked."""
    repository, _, named_revision = source.partition("@")
    revision = named_revision or None
    receipt = cache_dir() / "downloads" / quote(source, safe="")
    try:
        snapshot = _cached(repository, revision, options)
        if snapshot and receipt.exists() and receipt.read_text() == str(snapshot):
            return snapshot
        try:
            snapshot = _fetch(repository, revision, options)
        except Exception as error:
            if snapshot is None or isinstance(error, UserError):
                raise
            # Another library filled the cache, and may have left out files that only denoised reads.
            log.warning("using the cached %s as it is, since the Hub cannot be asked: %.100s", source, error)
            return snapshot
        with suppress(OSError):
            write_whole(receipt, str(snapshot).encode())
        return snapshot
    except UserError:
        raise
    except errors.HFValidationError as error:
        raise DownloadError(f"{source} is neither a folder nor a Hub id such as google/ddpm-cifar10-32") from error
    except errors.RevisionNotFoundError as error:
        raise DownloadError(f"{repository} has no revision {revision}") from error
    except errors.HfHubHTTPError as error:
        raise DownloadError(
            f"{source} is not a folder here, and the Hub answered {error.response.status_code} for it;"
            " check the name and, if the model is private or gated, set HF_TOKEN"
        ) from error
    except Exception as error:  # The Hub's HTTP client has its own family of errors.
        raise DownloadError(f"cannot download {source}: {error}; check the network or give a folder") from error


def _cached(repository: str, revision: str | None, options: Config) -> Path | None:
    """The snapshot, if it holds a whole model."""
    for name in layout.SCHEDULE_FILES:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(path, str):
            snapshot = Path(path).parents[name.count("/")]
            with suppress(UserError):
                layout.describe(snapshot, options)
                return snapshot
    return None


def _fetch(repository: str, revision: str | None, options: Config) -> Path:
    offered = huggingface_hub.list_repo_files(repository, revision=revision)
    snapshot = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=layout.SMALL_FILES))
    found = layout.describe(snapshot, options, {snapshot / name for name in offered}.__contains__)
    weights = [path.relative_to(snapshot).as_posix() for path in found.weight_files]
    # By the commit, which names the snapshot, in case the branch has moved since.
    return Path(huggingface_hub.snapshot_download(repository, revision=snapshot.name, allow_patterns=weights))
