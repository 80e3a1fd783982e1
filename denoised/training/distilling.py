"""`denoised distill`: tune all of a model's weights together with a few-step table, and save them as a new model."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import Progress

from denoised.errors import UserError
from denoised.files import prepare_to_write, write_whole
from denoised.model import checkpoints
from denoised.model.calibration.saved_tuning import SavedTuning
from denoised.model.calibration.stages import Stages
from denoised.model.calibration.tuning import Budget
from denoised.model.checkpoints import Checkpoint
from denoised.model.memory_errors import explain_out_of_memory
from denoised.model.networks.unet import UNet
from denoised.model.pipeline import Pipeline
from denoised.model.sampling import fitted
from denoised.model.sampling.fitted import Calibration, Fit
from denoised.training.learning_network import LearningNetwork


def check_arguments(original: Checkpoint, out: Path) -> None:
    if original.autoencoder or original.schedule.score_network:
        raise UserError("distilling a latent or NCSN++ model is not implemented")
    if original.metadata.distilled:
        raise UserError("this model is distilled already; give the original")
    _check_is_free(out)


def distil(pipeline: Pipeline, steps: int, out: Path, budget: Budget) -> Fit:
    """The U-Net must have had its norms modulated. A run that was interrupted goes on."""
    if not pipeline.samplers.flow_is_safe:
        raise UserError(
            "the new model would follow this one's flow, which ends in noise for some seeds; train it for longer"
        )
    saved = SavedTuning("weights", pipeline.checkpoint, steps)
    no_room = f"{pipeline.device} is out of memory; free some, or lower --steps"
    with Progress() as bar, explain_out_of_memory(no_room):
        stages = Stages(pipeline, None, bar)
        start = saved.start() or stages.fit([steps], highest_last_sigma=math.inf)[0]
        saved.begin(start)
        network = LearningNetwork(pipeline, budget.compiles)
        numbers = stages.tune(start, network, saved, budget.seconds)
        with _draft_of(out) as draft:
            checkpoints.save(_distilled(pipeline.checkpoint, network.unet), draft)
            student = checkpoints.load(str(draft))  # So that what is checked is what will be served.
            student.unet.to(pipeline.device).modulate_norms()
            [fit] = stages.check([numbers], Pipeline.untuned(student, network.batch))
            if not fit.wins:
                raise UserError(f"the result is no better than the original in {steps} steps; give more --minutes")
            made = Calibration(fingerprint=student.fingerprint, guidance=1, default_steps=steps, fits={steps: fit})
            write_whole(draft / fitted.FILE_NAME, made.following([]).model_dump_json().encode())
    saved.remove()
    return fit


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """A folder whose contents move to `out` if all goes well. It is inside `out`, which may be a mount."""
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as draft:
        yield Path(draft)
        _check_is_free(out)
        for path in list(Path(draft).iterdir()):
            path.rename(out / path.name)


def _check_is_free(out: Path) -> None:
    if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise UserError(f"{out} is not empty; choose another --out")
    prepare_to_write(out)


def _distilled(original: Checkpoint, tuned: UNet) -> Checkpoint:
    """Without the embedding for no class: its guidance is in the weights, and more cannot be asked for."""
    classes, tensors = len(original.classes), tuned.state_dict()
    if classes:
        tensors["class_embedding.weight"] = tensors["class_embedding.weight"][:classes]
    unet = UNet(tuned.config.model_copy(update={"num_class_embeds": classes or None}))
    unet.load_state_dict(tensors)
    changes = {"distilled": True, "guidance": 1.0, "sampler": None, "steps": None}
    return Checkpoint(unet, original.schedule, original.metadata.model_copy(update=changes))
