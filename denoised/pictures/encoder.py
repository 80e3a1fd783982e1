"""Make PNGs in another process, where they do not hold this one's GIL. That process runs this module."""

import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from denoised.pictures import png


class Encoder:
    """For one thread. Its process ends with this one, when its input closes."""

    def __init__(self) -> None:
        self._process = _start()

    def encode(self, pictures: Sequence[np.ndarray], records: Sequence[dict[str, Any]]) -> list[bytes]:
        """The pictures must be of one size."""
        process = self._process
        assert process.stdin and process.stdout
        job = pickle.dumps((np.stack(pictures), records))
        try:
            process.stdin.write(job)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError, MemoryError) as error:
            process.communicate()
            if process.returncode > 0:
                raise RuntimeError("the process that makes PNGs has failed") from error
            self._process = _start()
            raise MemoryError("the process that makes PNGs was killed") from error  # The likeliest cause.


def _start() -> subprocess.Popen[bytes]:
    # In a session of its own, so that it outlasts a Ctrl-C for as long as there are pictures to deliver.
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            pictures, records = pickle.load(sys.stdin.buffer)
            sys.stdout.buffer.write(pickle.dumps(list(map(png.encode, pictures, records, strict=True))))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
