"""Run `denoised` on a simulated machine, from a test."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from denoised.model.sampling.spectrum import spectrum_of
from tests import commands
from tests.deployment import Deployment, environment
from tests.simulated_cuda.machine import BREACH, Machine
from tests.simulated_cuda.patching import simulate

COMMAND = [sys.executable, "-m", "tests.simulated_cuda"]


def run(
    *arguments: Any, machine: Machine | None = None, cwd: Path | None = None, **settings: Any
) -> subprocess.CompletedProcess[str]:
    """As `tests.deployment.run`. A breach fails the test."""
    variables = environment(**settings) | (machine or Machine()).environment()
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert BREACH not in result.stderr, result.stderr
    return result


def call(*arguments: Any, machine: Machine | None = None, **options: Any) -> subprocess.CompletedProcess[str]:
    """As `tests.commands.call`. A breach fails the test."""
    spectrum_of.cache_clear()  # Its tensors belong to the simulator that they were made under.
    try:
        with simulate(machine):
            return commands.call(*arguments, **options)
    finally:
        spectrum_of.cache_clear()


def spawn(deployment: Deployment, *arguments: Any, machine: Machine | None = None, **settings: Any) -> subprocess.Popen:
    """The caller must see that BREACH is not in the deployment's logs."""
    variables = environment(**deployment.settings | settings) | (machine or Machine()).environment()
    return deployment.spawn([*COMMAND, *arguments], variables)
