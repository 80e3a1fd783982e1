"""Translate between a network's tensors and diffusers' weight files."""

import os
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from denoised.errors import UserError
from denoised.model.memory_errors import is_out_of_memory
from denoised.model.networks.deferred import defer

Rename = Callable[[str], str | None]  # It gives None for a tensor that is to be ignored.

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_FUSED, _PARTS = "to_qkv", ("to_q", "to_k", "to_v")


def _modern(name: str) -> str:
    if name == "time_proj.W":  # Older files have these frequencies under both names.
        return "time_proj.weight"
    return re.sub(r"(?<=\.)(query|key|value|proj_attn)(?=\.)", lambda old: _OLD_ATTENTION_NAMES[old[0]], name)


class StoredTensors(Mapping[str, Tensor]):
    """Those of a file or its shards, each read when it is asked for, and given in fp32.

    The files stay open, so deleting them, or renaming others over them, changes nothing here.
    """

    def __init__(self, paths: Sequence[Path], rename: Rename = _modern) -> None:
        self.path, self.rename = paths[0], rename
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            with _explaining_damage(path):
                opened, entries = path.stat(), _entries(path)
            for name, shape, read in entries:
                if new := rename(name):
                    self.shapes[new], self._readers[new] = shape, partial(_read_unchanged, path, opened, read)

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def fill[Network: nn.Module](network: Network, stored: StoredTensors, deferred: Collection[nn.Module] = ()) -> Network:
    """From exactly its tensors. The weights of the `deferred` layers are left in their files."""
    _check_match({str(stored.rename(name)): tuple(tensor.shape) for name, tensor in export(network).items()}, stored)

    def take(name: str) -> Tensor:
        if _FUSED in name:
            return torch.cat([stored[name.replace(_FUSED, part)] for part in _PARTS])
        return stored[name]

    for name, layer in network.named_modules():
        if layer in deferred:
            defer(layer, lambda name=name: take(f"{name}.weight"))  # type: ignore[misc]
    names = {name: str(stored.rename(name)) for name in network.state_dict()}
    tensors = {name: take(name) for name in set(names.values())}  # A tied weight has two names.
    network.load_state_dict({name: tensors[stored_name] for name, stored_name in names.items()}, assign=True)
    return network.eval().requires_grad_(False)


def export(network: nn.Module) -> dict[str, Tensor]:
    """Its tensors as diffusers names them."""
    tensors = {}
    for name, tensor in network.state_dict().items():
        if _FUSED in name:
            for part, third in zip(_PARTS, tensor.chunk(3), strict=True):
                tensors[name.replace(_FUSED, part)] = third
        else:
            tensors[name] = tensor
    return tensors


def contents(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """In the order of their names, for a digest."""
    return (tensors[name].cpu().contiguous().numpy().data for name in sorted(tensors))


def _entries(path: Path) -> list[tuple[str, tuple[int, ...], Callable[[], Tensor]]]:
    """Each tensor's name and shape, and how to get a copy of it."""
    if path.name.endswith(".bin"):
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return [(name, tuple(tensor.shape), tensor.clone) for name, tensor in tensors.items()]
    # Not mapped: the pages that were read would count as this process's memory.
    file = safetensors.safe_open(path, "pt", backend="pread")
    names = file.keys()
    return [(name, tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name)) for name in names]


def _read_unchanged(path: Path, opened: os.stat_result, read: Callable[[], Tensor]) -> Tensor:
    """Or one model could be served under another's fingerprint."""
    with suppress(FileNotFoundError):
        now = path.stat()
        if now.st_ino == opened.st_ino and now.st_mtime_ns != opened.st_mtime_ns:
            raise UserError(f"{path} was overwritten while it was being loaded; start again")
    with _explaining_damage(path):
        return read()


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{path} is damaged or holds more than tensors; fetch it again (with git, run `git lfs pull`)"
        ) from error


def _check_match(expected: dict[str, tuple[int, ...]], stored: StoredTensors) -> None:
    shapes = stored.shapes
    faults = {
        "lacks": expected.keys() - shapes.keys(),
        "has extra": shapes.keys() - expected.keys(),
        "has wrongly shaped": {name for name in expected.keys() & shapes.keys() if expected[name] != shapes[name]},
    }
    for fault, names in faults.items():
        if names:
            listed = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            raise UserError(f"{stored.path} does not fit its config.json: it {fault} {listed}")
