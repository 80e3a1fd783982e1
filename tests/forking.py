"""Start `python -m ...` as a fork of a process that has already imported torch, which saves two seconds each time.

The fork is a real process, with its own environment, signals and exit status. It does not inherit the test's
resource limits, and leaves without Python's finalisation; a test of those sets `forks = False`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

from tests.deployment import Deployment

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "denoised.worker.main", "denoised.app.main", "denoised.cli"])


def _run_module(arguments, env, cwd, log):
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


class Fork(_context.Process):
    """With as much of Popen's interface as the tests use."""

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode

    def send_signal(self, number):
        if self.exitcode is None:
            os.kill(self.pid, number)


class ForkingDeployment(Deployment):
    forks = True

    def start_process(self, command, env, cwd, log):
        if not self.forks or command[:2] != [sys.executable, "-m"]:
            return super().start_process(command, env, cwd, log)
        log.write_text("")
        process = Fork(target=_run_module, args=(command[2:], env, cwd, log))
        process.start()
        return process
