"""What an unfinished tuning keeps in the cache, so that the same command goes on with it."""

import shutil
from typing import Literal

from denoised.files import cache_dir, write_whole
from denoised.model.checkpoints import Checkpoint
from denoised.model.sampling.fitted import Numbers

FORMAT = 1


class SavedTuning:
    def __init__(self, kind: Literal["table", "weights"], checkpoint: Checkpoint, steps: int) -> None:
        name = f"{kind}-{checkpoint.fingerprint}-{checkpoint.metadata.guidance:g}-{steps}-format{FORMAT}"
        self._folder = cache_dir() / "tuning" / name
        self._start_file, self.state_file = self._folder / "start.json", self._folder / "state.pt"

    def start(self) -> Numbers | None:
        """The table that it began from."""
        return Numbers.model_validate_json(self._start_file.read_bytes()) if self._start_file.exists() else None

    def begin(self, start: Numbers) -> None:
        write_whole(self._start_file, start.model_dump_json().encode())

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
