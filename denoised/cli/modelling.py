"""`denoised calibrate`, `distill`, `train` and `evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
lazy from pydantic import ValidationError

from denoised.errors import UserError, describe
lazy from denoised.cli.reports import print_calibration, print_distilling, print_evaluation
lazy from denoised.evaluation import run as evaluating
lazy from denoised.jobs.request import GenerateRequest
lazy from denoised.jobs.resolving import resolve
lazy from denoised.jobs.validation import validate
lazy from denoised.model import checkpoints
lazy from denoised.model.calibration import run as calibrating
lazy from denoised.model.calibration.tuning import Budget
lazy from denoised.model.cards import card_of
lazy from denoised.model.loading import load_pipeline, load_runner, pipeline_for, runner_for
lazy from denoised.model.memory_errors import explain_out_of_memory
lazy from denoised.model.runtime import devices
lazy from denoised.model.sampling.samplers import check_name
lazy from denoised.settings import parse_model, read_settings
lazy from denoised.training import distilling
lazy from denoised.training import run as training
lazy from denoised.training.plan import Flags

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
        typer.Option(min=2, max=20, help="A step count; repeat it.", show_default="6 and 8; 4 with --minutes"),
    ] = None,
    minutes: Annotated[float | None, typer.Option(min=0.01, help="Then tune them by gradient for this long.")] = None,
    images: Annotated[
        int | None, typer.Option(min=16, help="Seeds to fit on.", show_default="128; 32 above 64×64")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, show_default="the model's folder; the cache for a Hub model"),
    ] = None,
) -> None:
    """Fit the few-step sampler for a model. It needs no data."""
    source, settings = parse_model(model).source, read_settings()
    runner = load_runner(source, settings, for_tuning=bool(minutes))
    pipeline, budget = pipeline_for(runner), Budget.of(minutes, runner) if minutes else None
    path = out or calibrating.default_path(source, pipeline.checkpoint)
    step_counts = sorted(set(steps or (calibrating.TUNED_STEP_COUNTS if budget else calibrating.STEP_COUNTS)))
    result = calibrating.calibrate(pipeline, step_counts, images, path, budget)
    print_calibration(result, path, pipeline.checkpoint.metadata.sampler, pipeline.samplers.flow_is_safe)


def distill(
    model: Model,
    out: Annotated[Path, typer.Option("--out", "-o", help="The new model's folder.")],
    steps: Annotated[int, typer.Option(min=1, max=8, help="Evaluations for a picture.")] = 4,
    minutes: Annotated[float, typer.Option(min=0.01, help="For tuning; fitting and checking come on top.")] = 15,
) -> None:
    """Make a model that draws the same pictures in a few evaluations. It needs no data."""
    settings, checkpoint = read_settings(), checkpoints.load(parse_model(model).source)
    distilling.check_arguments(checkpoint, out)  # Before the minutes that compiling takes.
    runner = runner_for(checkpoint, devices.visible(settings.device)[0], settings, for_tuning=True)
    print_distilling(distilling.distil(pipeline_for(runner), steps, out, Budget.of(minutes, runner)), out)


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
    given = dict(locals())
    try:
        flags = Flags(**{name: given[name] for name in Flags.model_fields})
    except ValidationError as error:
        raise UserError(f"bad flag: {describe(error)}") from error
    if not training.train(data, out, flags, steps, minutes, read_settings()):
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
    asked = validate(GenerateRequest, {"sampler": sampler, "steps": steps, "guidance": guidance})
    check_name(sampler, "bad flag", allow_fitted=True)
    spec = parse_model(model)
    pipeline = load_pipeline(spec.source, read_settings())
    request = resolve(asked, card_of(spec.name, pipeline.samplers))  # The very defaults that a caller would get.
    with explain_out_of_memory(f"{pipeline.device} is out of memory; free some, or give --images 0 or fewer --samples"):
        result = evaluating.evaluate(pipeline, request, data, images, samples, sheet)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        print_evaluation(result)
