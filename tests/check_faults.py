"""The fault run in short. Run by `make slow-checks`."""

import pytest

from benchmarks import faults
from tests.servers import CannotMount


def test_the_fault_run_in_short():
    try:
        faults.run(jobs=110, faults=11, seed=3, lease_seconds=2)
    except CannotMount as error:
        pytest.skip(f"a small disk cannot be mounted: {error}")
