"""`denoised doctor`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from denoised.errors import UserError
lazy from denoised.doctor.run import examine
lazy from denoised.model import checkpoints
lazy from denoised.model.checkpoints.random_weights import random_checkpoint
lazy from denoised.settings import parse_models, read_settings


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[M]", help="A Hub id or a folder.", show_default="those to be served")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Try the default architecture, with no download.")
    ] = False,
    no_model: Annotated[bool, typer.Option("--no-model", help="Check only the host.")] = False,
) -> None:
    """Check that this host can serve, and print a report to paste into a bug report."""
    if sum(map(bool, (model, random_weights, no_model))) > 1:
        raise UserError("give only one of a model, --random-weights and --no-model")
    settings = read_settings(models=[model] if model else None)
    models: dict[str, Callable[[], checkpoints.Checkpoint]] = {}
    if random_weights:
        models = {"random weights": random_checkpoint}
    elif not no_model:
        models = {spec.name: partial(checkpoints.load, spec.source) for spec in parse_models(settings.models)}
    faults = 0
    for finding in examine(settings, models):
        print(finding, flush=True)
        faults += finding.is_fault
    raise typer.Exit(1 if faults else 0)
