"""Copy between the host and a device without making the host wait. On a CPU nothing is copied."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Fence:
    """Marks the work that a device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record(torch.cuda.current_stream(device))

    @property
    def is_passed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # torch pins its memory.
        self.fence = Fence(tensor.device)

    def result(self) -> np.ndarray:
        if not self.fence.is_passed:
            self.fence.wait()
        return self._copy.numpy()
