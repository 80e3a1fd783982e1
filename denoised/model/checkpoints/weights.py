"""Translate between a network's tensors and diffusers' weight files."""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from denoised.errors import UserError

Network = TypeVar("Network", bound=nn.Module)

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_FUSED, _PARTS = "to_qkv", ("to_q", "to_k", "to_v")


def read(build: Callable[[], Network], paths: Sequence[Path]) -> Network:
    """Build a network in fp32 from a file, or its shards, that holds exactly its tensors."""
    with torch.device("meta"):
        network = build()
    return fill(network, paths, _modern)


def fill(network: Network, paths: Sequence[Path], rename: Callable[[str], str | None]) -> Network:
    """Names are matched after `rename`, which gives None for a tensor that is to be ignored."""
    stored = {new: tensor for path in paths for name, tensor in _read(path).items() if (new := rename(name))}
    _check_match({str(rename(name)): tensor for name, tensor in export(network).items()}, stored, paths[0])

    @cache  # A tied weight is asked for twice.
    def take(name: str) -> Tensor:
        """Each is let go as it is copied. Without the copy, rewriting the file would change the model."""
        if _FUSED in name:
            return torch.cat([stored.pop(name.replace(_FUSED, part)) for part in _PARTS]).float()
        return stored.pop(name).to(torch.float32, copy=True)

    network.load_state_dict({name: take(str(rename(name))) for name in network.state_dict()}, assign=True)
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


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.name.endswith(".bin"):
            return torch.load(path, map_location="cpu", weights_only=True)
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise UserError(
            f"{path} is damaged or holds more than tensors; fetch it again (with git, run `git lfs pull`)"
        ) from error


def _modern(name: str) -> str:
    if name == "time_proj.W":  # Older files have these frequencies under both names.
        return "time_proj.weight"
    return re.sub(r"(?<=\.)(query|key|value|proj_attn)(?=\.)", lambda old: _OLD_ATTENTION_NAMES[old[0]], name)


def _check_match(expected: dict[str, Tensor], stored: dict[str, Tensor], path: Path) -> None:
    faults = {
        "lacks": expected.keys() - stored.keys(),
        "has extra": stored.keys() - expected.keys(),
        "has wrongly shaped": {n for n in expected.keys() & stored.keys() if expected[n].shape != stored[n].shape},
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise UserError(f"{path} does not fit its config.json: it {fault} {', '.join(sorted(names)[:3])}{more}")
