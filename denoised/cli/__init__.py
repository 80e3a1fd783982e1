"""The `denoised` command: argument parsing and wiring only.

Its imports are lazy, so that help is instant and the API never loads torch.
"""

import logging
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from denoised.cli import doctor, generating, modelling, serving
from denoised.errors import EXIT_UNUSABLE, UserError

app = typer.Typer(
    help="Serve, train and evaluate diffusion models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, keys among them.
)
for command in (
    serving.serve,
    serving.api,
    serving.worker,
    serving.webhooks,
    generating.generate,
    modelling.calibrate,
    modelling.distill,
    modelling.train,
    modelling.evaluate,
    doctor.doctor,
    serving.health,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("denoised", version("denoised"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


class _ToCurrentStderr(logging.StreamHandler):
    """A progress bar replaces stderr while it is shown, to keep lines above it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def main() -> None:
    logging.basicConfig(
        handlers=[_ToCurrentStderr()],
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    logging.getLogger("denoised").setLevel(logging.INFO)
    try:
        app()
    except UserError as error:
        print("denoised:", *str(error).split(), file=sys.stderr)
        sys.exit(EXIT_UNUSABLE)
