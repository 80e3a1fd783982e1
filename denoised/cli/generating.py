"""`denoised generate`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

lazy from denoised.client.connection import Connection
lazy from denoised.client.picture_set import read_prompts
lazy from denoised.client.set_builder import SetBuilder
lazy from denoised.jobs.request import EditRequest

_REQUEST = "Request (see GET /v1/models)"
Text = Annotated[str | None, typer.Option(rich_help_panel=_REQUEST)]
Count = Annotated[int | None, typer.Option(rich_help_panel=_REQUEST)]
Number = Annotated[float | None, typer.Option(rich_help_panel=_REQUEST)]
Upload = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, rich_help_panel=_REQUEST)]


def generate(
    out: Annotated[Path, typer.Option(help="Gets <seed>.png files. Run again, only what is missing is drawn.")],
    n: Annotated[
        int | None,
        typer.Option(
            "-n", "--n", min=1, max=10**8, help="How many pictures.", show_default="1, or one for each prompt"
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A prompt on each line. The pictures take them in turn."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="The first of N seeds. Independent sets need seeds at least N apart.", show_default="random"),
    ] = None,
    balanced: Annotated[bool, typer.Option("--balanced", help="Equally many of each class, a folder each.")] = False,
    url: Annotated[str, typer.Option(envvar="DENOISED_URL")] = "http://127.0.0.1:8000",
    key: Annotated[str | None, typer.Option(envvar="DENOISED_API_KEY")] = None,
    model: Text = None,
    fingerprint: Text = None,
    table: Text = None,
    precision: Text = None,
    sampler: Text = None,
    steps: Count = None,
    eta: Number = None,
    label: Text = None,
    label_pin: Annotated[str | None, typer.Option(hidden=True)] = None,
    guidance: Number = None,
    prompt: Text = None,
    negative_prompt: Text = None,
    width: Count = None,
    height: Count = None,
    image: Upload = None,
    mask: Upload = None,
    strength: Number = None,
    repaint: Text = None,
    resample: Count = None,
) -> None:
    """Fill a folder with pictures from a running service."""
    flags = dict(locals())
    fields = {name: flags[name] for name in EditRequest.model_fields if flags[name] is not None}
    uploads = {name: path.read_bytes() for name, path in (("image", image), ("mask", mask)) if path}
    for number in (signal.SIGINT, signal.SIGTERM):  # Either cancels the jobs on the way out.
        signal.signal(number, signal.default_int_handler)
    lines = read_prompts(prompts) if prompts else []
    n = n or len(lines) or 1
    drawn = SetBuilder(Connection(url, key), uploads).fill(out, n, fields, balanced, lines)
    print(f"{out} holds the {n:,} pictures; {drawn:,} are new")
