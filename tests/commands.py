"""Run `denoised` in the test's own process, which saves the seconds that importing torch takes.

Where the process itself is what is tested, or a library reads the environment on import, use `tests.deployment.run`.
"""

import io
import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from denoised.cli import main
from tests.deployment import environment


def call(*arguments, cwd=None, **settings):
    """Takes and returns what `tests.deployment.run` does."""
    command, logger = ["denoised", *map(str, arguments)], logging.getLogger("denoised")
    with ExitStack() as undo:
        undo.enter_context(patch.object(sys, "argv", command))
        undo.enter_context(patch.dict(os.environ, environment(**settings), clear=True))
        undo.enter_context(chdir(cwd or "."))
        # The command sets up logging only if there are no handlers, and pytest has added its own.
        undo.enter_context(patch.object(logging.root, "handlers", []))
        undo.callback(logger.setLevel, logger.level)
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))
        stdout = undo.enter_context(redirect_stdout(io.StringIO()))
        stderr = undo.enter_context(redirect_stderr(io.StringIO()))
        with pytest.raises(SystemExit) as ending:
            main()
    return subprocess.CompletedProcess(command, ending.value.code, stdout.getvalue(), stderr.getvalue())
