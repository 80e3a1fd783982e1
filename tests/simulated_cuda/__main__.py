"""`denoised`, with the same arguments, on the machine that $SIMULATED_CUDA describes."""

import os
import subprocess
import sys
from typing import Any

from denoised.cli import main
from tests.simulated_cuda import COMMAND, EXIT_BREACH, BreachError, Machine, simulate


class _SimulatingWorkers(subprocess.Popen):
    """`serve`, and `worker` on several cards, start workers of their own."""

    def __init__(self, args: Any, *others: Any, **options: Any) -> None:
        if isinstance(args, list) and "worker" in args and args[args.index("worker") - 1] == "denoised":
            args = [*COMMAND, *args[args.index("worker") :]]
        super().__init__(args, *others, **options)


machine = Machine.from_environment()
os.environ.update(machine.environment())
subprocess.Popen = _SimulatingWorkers
try:
    with simulate(machine):
        main()
except BreachError:
    sys.exit(EXIT_BREACH)
