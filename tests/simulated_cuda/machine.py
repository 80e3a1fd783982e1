"""What is simulated, and how that is passed to another process."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

EXIT_BREACH = 70
# These begin lines on stderr, which outlast a process that is killed.
BREACH = "simulated CUDA: breach:"
CONTEXT = "simulated CUDA: context on"

_VARIABLE = "SIMULATED_CUDA"


@dataclass(frozen=True)
class Machine:
    """By default one Ampere card, with the build of torch that is on PyPI."""

    cards: tuple[str, ...] = ("8.0",)  # The compute capability of each.
    memory: int = 16 << 30  # Bytes on each card.
    multiprocessors: int = 2  # Few, so that tiles are small enough for a CPU.
    driver: str = "13.0"  # The newest CUDA that the driver supports.
    driver_error: str | None = None  # Any other reason for which CUDA does not start.
    compile_error: str | None = None  # Why torch.compile fails. If it does not, it changes nothing.
    cuda: str | None = "13.0"  # What torch is built for; None for the CPU alone.
    kernels: tuple[str, ...] = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")

    def environment(self) -> dict[str, str]:
        """The variables with which another process simulates this machine, from any folder."""
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        return {_VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @classmethod
    def from_environment(cls) -> Machine:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))
