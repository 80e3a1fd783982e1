"""A CUDA device for tests: tensors hold CPU values, report `cuda:N`, and must keep CUDA's rules.

    python -m tests.simulated_cuda worker --model M      # The machine is described by $SIMULATED_CUDA, in JSON.

    with simulate(Machine(memory=10**8)) as simulator:   # In this process, and in threads started meanwhile.
        ...

Only torch is patched. The kernels are the CPU's, so it shows nothing of a GPU's speed or rounding. Streams do
nothing, and there is no NCCL or generator on the device. It counts each thread's launches and waits.
"""

from tests.simulated_cuda.commands import COMMAND, call, run, spawn
from tests.simulated_cuda.machine import BREACH, CONTEXT, EXIT_BREACH, Machine
from tests.simulated_cuda.patching import BreachError, simulate

__all__ = ["BREACH", "COMMAND", "CONTEXT", "EXIT_BREACH", "BreachError", "Machine", "call", "run", "simulate", "spawn"]
