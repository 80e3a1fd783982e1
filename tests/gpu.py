"""A GPU for tests: the simulated one, or under `make gpu-test` this host's own."""

import os
from contextlib import nullcontext

import pytest

from tests import commands, simulated_cuda
from tests.deployment import DENOISED

IS_REAL = bool(os.environ.get("REAL_GPU"))

simulated_only = pytest.mark.skipif(IS_REAL, reason="needs a simulated card")


def present():
    """In this process, for a while."""
    return nullcontext() if IS_REAL else simulated_cuda.simulate()


def call(*arguments, **options):
    return (commands.call if IS_REAL else simulated_cuda.call)(*arguments, **options)


def succeed(*arguments, **options):
    result = call(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def spawn(deployment, *arguments):
    return deployment.spawn([*DENOISED, *arguments]) if IS_REAL else simulated_cuda.spawn(deployment, *arguments)
