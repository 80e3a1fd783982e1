"""A row as bytes, so that another process can go on with it."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from denoised.model.sampling.planes import gather
from denoised.model.sampling.row import Row
from denoised.model.transfers import upload

STATE_FORMAT = 2  # 1 also held the state of the row's generator, which its seed and step decide.


def save_states(rows: Sequence[Row], signature: str) -> list[bytes]:
    """Of rows of one pool. `signature` is that of the network that stepped them."""
    # In one transfer, since each one from a GPU waits for all the work queued before it.
    planes = gather([plane for row in rows for plane in (row.x, row.estimate, *row.history)]).cpu()
    return [
        safetensors.torch.save(
            {"position": torch.tensor([STATE_FORMAT, row.step]), "planes": own, "signature": _as_tensor(signature)}
        )
        for row, own in zip(rows, planes.split([2 + len(row.history) for row in rows]), strict=True)
    ]


def restore(state: bytes, start: Row, signature: str) -> Row:
    """Continue `start` from a saved state, or leave it to start again if the state is unusable.

    Steps made in other arithmetic are unusable: the picture would be one that no worker can draw again.
    """
    pool = start.x.pool
    try:
        tensors = safetensors.torch.load(state)
        (version, step), planes = tensors["position"].tolist(), tensors["planes"]
    except safetensors.SafetensorError, KeyError, ValueError:
        return start
    if not (1 <= version <= STATE_FORMAT and 0 <= step < len(start.recipe.table)):
        return start
    if planes.shape[1:] != pool.shape or len(planes) < 2:
        return start
    if "signature" in tensors and not torch.equal(tensors["signature"], _as_tensor(signature)):
        return start
    [[x, estimate, *history]] = pool.store(upload(planes.numpy(), pool.device))
    return start._replace(step=step, x=x, estimate=estimate, history=tuple(history))


def _as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)
