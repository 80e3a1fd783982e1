"""Results as people read them in a terminal."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table

lazy from denoised.evaluation.run import Evaluation
lazy from denoised.model.sampling.fitted import Calibration, Fit
lazy from denoised.model.sampling.samplers import FLOW_SAMPLER


def print_calibration(calibration: Calibration, path: Path, own_sampler: str | None, flow_is_safe: bool) -> None:
    _print_fits(calibration.fits.values())
    if not flow_is_safe:
        print(
            "The default stays as it is: these tables follow the model's flow, which ends in noise for some seeds."
            " Train it for longer. Until then, only requests that give sampler=fitted and its steps use them."
        )
    elif calibration.default_steps and own_sampler:
        print(
            f"The default stays {own_sampler}, which the model's denoised.json names; requests for these steps get"
            " fitted where it beats unipc. If `denoised evaluate --sampler fitted` finds it as good, remove"
            f' "sampler" from that file, and the default becomes fitted in {calibration.default_steps} steps.'
        )
    elif calibration.default_steps:
        print(f"The default becomes fitted in {calibration.default_steps} steps.")
    else:
        print("No step count is good enough to be the default; those that beat unipc are used when asked for.")
    print(f"Saved to {path}. Workers read it when they start.")


def print_distilling(fit: Fit, out: Path) -> None:
    _print_fits([fit])
    print(f"Serve it with: denoised serve --model {out}")


def _print_fits(fits: Iterable[Fit]) -> None:
    table = Table("steps", "sampler", "fidelity, dB", "worst of 32", "detail", title="On seeds that were not fitted")
    for fit in fits:
        for name, quality in (("fitted", fit.quality), (FLOW_SAMPLER, fit.general)):
            figures = f"{quality.fidelity:.1f}", f"{quality.worst:.1f}", f"{quality.detail:.2f}"
            table.add_row(str(len(fit.timesteps)), name, *figures)
        table.add_section()
    Console().print(table)


def print_evaluation(evaluation: Evaluation) -> None:
    if likelihood := evaluation.likelihood:
        given = ", given their classes" if likelihood.given_class else ""
        print(
            f"Bits per dimension ({likelihood.method}, {likelihood.images} {likelihood.bit_depth}-bit pictures{given})"
        )
        for name, (value, error) in (likelihood.terms | {"total": likelihood.bits_per_dimension}).items():
            print(f"  {name:<16}{value:9.4f} ± {error:.4f}")
    if quality := evaluation.quality:
        print(
            f"Distance of {quality.samples} samples ({quality.sampler}, {quality.steps} steps, guidance"
            f" {quality.guidance:g}) from {quality.real_pictures} real pictures; not Inception FID"
        )
        print("  DINOv2 KID      {:9.3f} ± {:.3f}".format(*quality.dinov2_kid))
        print(f"  DINOv2 Fréchet  {quality.dinov2_frechet:9.1f}")
        print(f"{quality.sheet}: each row is a sample, then its nearest training pictures.")
