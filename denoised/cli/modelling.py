"""`denoised calibrate`, `train` and `evaluate`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from denoised.errors import UserError, describe

Model = Annotated[str, typer.Argument(metavar="M", help="A Hub id (optionally @revision) or a folder.")]
Data = Annotated[
    Path,
    typer.Argument(help="A folder of pictures (sub-folders are classes), an .npy or .npz array, or IDX files."),
]
_CHOSEN = "chosen from the data and the device"


def calibrate(
    model: Model,
    steps: Annotated[
        list[int] | None,
        typer.Option(min=2, max=20, help="A step count; repeat it.", show_default="6 and 8"),
    ] = None,
    images: Annotated[
        int | None, typer.Option(min=16, help="Seeds to fit on.", show_default="128; 32 above 64×64")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, show_default="the model's folder; the cache for a Hub model"),
    ] = None,
) -> None:
    """Fit the few-step sampler for a model. It needs no data."""
    from rich.progress import Progress

    from denoised.cli.reports import print_calibration
    from denoised.files import prepare_to_write, write_whole
    from denoised.model import calibration
    from denoised.model.devices import explain_out_of_memory
    from denoised.model.fitting import STEP_COUNTS, Fitter
    from denoised.model.loading import repertoire_of
    from denoised.model.network import load_network
    from denoised.settings import parse_model, read_settings

    source = parse_model(model).source
    network, step_counts = load_network(source, read_settings()), sorted(set(steps or STEP_COUNTS))
    beside = Path(source).expanduser()
    path = out or (
        beside / calibration.FILE_NAME if os.access(beside, os.W_OK) else calibration.cached_path(network.checkpoint)
    )
    prepare_to_write(path.parent)
    before = repertoire_of(network)
    same_guidance = before.calibration and before.calibration.guidance == network.checkpoint.notes.guidance
    _, height, width = network.checkpoint.shape
    with Progress() as bar, explain_out_of_memory(f"{network.device} is out of memory; free some, or lower --images"):
        fitter = Fitter(network, images or (128 if height * width <= 64 * 64 else 32), lambda n: bar.advance(task, n))
        task = bar.add_task("calibrating", total=fitter.evaluations(step_counts))
        result = fitter.calibrate(step_counts, before.calibration.fits if before.calibration and same_guidance else {})
    if not before.flow_is_safe:
        result.default_steps = None
    write_whole(path, result.following(list(before.calibrations)).model_dump_json().encode())
    print_calibration(result, path, network.checkpoint.notes.sampler, before.flow_is_safe)


def train(
    data: Data,
    out: Annotated[Path, typer.Option("--out", "-o", help="The model's folder. The same command resumes a run in it.")],
    process: Annotated[Literal["ddpm", "ncsn", "vp-sde", "ve-sde"] | None, typer.Option(show_default="ddpm")] = None,
    size: Annotated[int | None, typer.Option(metavar="PX", show_default=_CHOSEN)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop at this step.", show_default="20000")] = None,
    minutes: Annotated[float | None, typer.Option(min=0.01, help="Stop after this long in all.")] = None,
    schedule: Annotated[
        Literal["linear", "cosine"] | None, typer.Option(show_default="cosine; linear for vp-sde")
    ] = None,
    prediction: Annotated[Literal["epsilon", "v"] | None, typer.Option(show_default="v")] = None,
    init: Annotated[str | None, typer.Option(metavar="M", help="Fine-tune this model.")] = None,
    classes: Annotated[
        bool | None, typer.Option(help="Learn the data's classes.", show_default="if it has any")
    ] = None,
    flip: Annotated[bool | None, typer.Option(help="Mirror half the pictures.", show_default="no")] = None,
    seed: Annotated[int | None, typer.Option(show_default="random")] = None,
    channels: Annotated[int | None, typer.Option(help="1, 3 or 4.", show_default=_CHOSEN)] = None,
    width: Annotated[int | None, typer.Option(help="The U-Net's first level.", show_default=_CHOSEN)] = None,
    batch: Annotated[int | None, typer.Option(help="Over all processes.", show_default=_CHOSEN)] = None,
    learning_rate: Annotated[float | None, typer.Option("--learning-rate", "--lr", show_default=_CHOSEN)] = None,
    precision: Annotated[Literal["fp32", "bf16"] | None, typer.Option(show_default=_CHOSEN)] = None,
) -> None:
    """Train a model on your pictures."""
    flags = dict(locals())
    from pydantic import ValidationError

    from denoised.settings import read_settings
    from denoised.training import run
    from denoised.training.plan import Wishes

    try:
        wishes = Wishes(**{name: flags[name] for name in Wishes.model_fields})
    except ValidationError as error:
        raise UserError(f"bad flag: {describe(error)}") from error
    if not run.train(data, out, wishes, steps, minutes, read_settings()):
        raise typer.Exit(130)


def evaluate(
    model: Model,
    data: Data,
    sampler: Annotated[str | None, typer.Option(show_default="the model's")] = None,
    steps: Annotated[int | None, typer.Option(min=1, show_default="the sampler's")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, show_default="the model's")] = None,
    samples: Annotated[int, typer.Option(min=0, help="Pictures to draw and compare; 0 skips that.")] = 500,
    images: Annotated[int, typer.Option(min=0, help="Pictures to measure the likelihood of; 0 skips that.")] = 64,
    sheet: Annotated[Path, typer.Option(dir_okay=False, help="Samples beside their nearest training pictures.")] = Path(
        "nearest.png"
    ),
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure bits per dimension and sample quality."""
    from pydantic import ValidationError

    from denoised.cli.reports import print_evaluation
    from denoised.evaluation.run import Sampling, evaluate
    from denoised.jobs.request import GenerateRequest
    from denoised.jobs.resolving import resolve
    from denoised.model.devices import explain_out_of_memory
    from denoised.model.loading import repertoire_of
    from denoised.model.network import load_network
    from denoised.settings import parse_model, read_settings
    from denoised.worker.cards import card_of

    try:
        request = GenerateRequest.model_validate({"sampler": sampler, "steps": steps, "guidance": guidance})
    except ValidationError as error:
        raise UserError(f"bad flag: {describe(error)}") from error
    spec = parse_model(model)
    network = load_network(spec.source, read_settings())
    repertoire = repertoire_of(network)
    order = resolve(request, card_of(spec.name, repertoire))  # The very defaults that a caller would get.
    sampling = Sampling(
        samples,
        order.sampler,
        repertoire.table(order.sampler, order.steps, guided=order.guidance_scale != 1),
        order.guidance_scale,
    )
    with explain_out_of_memory(f"{network.device} is out of memory; free some, or give --images 0 or fewer --samples"):
        result = evaluate(network, data, images, sampling, sheet)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        print_evaluation(result)
