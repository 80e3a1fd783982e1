"""What a run keeps in its folder: the model to serve, and all that it takes to resume."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError

from denoised.errors import UserError, describe
from denoised.files import write_whole
from denoised.model import checkpoints
from denoised.model.codec import sheet
from denoised.model.pipeline import Pipeline
from denoised.model.sampling.samplers import SAFE_SAMPLER
from denoised.training import processes
from denoised.training.plan import Plan
from denoised.training.plot import loss_plot
from denoised.training.trainer import Trainer

STATE_FORMAT = "1"
_SHEET_STEPS = 10
_SHEET_PIXELS = 40 * 32 * 32


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._plan, self._state = path / "training/plan.json", path / "training/state.safetensors"

    def read_plan(self) -> Plan | None:
        """None if the folder is free for a new run."""
        if self._plan.exists():
            if self._has_model and not self.has_state:
                raise UserError(f"{self.path} holds a model, but no state to resume from; {self._how_to_go_on}")
            try:
                return Plan.model_validate_json(self._plan.read_bytes())
            except ValidationError as error:
                raise UserError(f"cannot read {self._plan}: {describe(error)}") from error
        if self.path.is_file() or any(p.is_file() and not p.name.startswith(".") for p in self.path.rglob("*")):
            raise UserError(f"{self.path} holds something other than a training run; choose a new --out")
        return None

    def write_plan(self, plan: Plan) -> None:
        write_whole(self._plan, plan.model_dump_json(indent=2).encode())

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    @property
    def _has_model(self) -> bool:
        return (self.path / checkpoints.SAVED_WEIGHTS).exists()

    @property
    def _how_to_go_on(self) -> str:
        return f"choose a new --out, with --init {self.path} to go on from its weights"

    def restore(self, trainer: Trainer) -> float:
        """Returns the seconds that the run has had so far."""
        try:
            state = safetensors.safe_open(self._state, "pt")
        except safetensors.SafetensorError as error:
            raise UserError(f"{self._state} is damaged ({error}); {self._how_to_go_on}") from error
        with state:
            if state.metadata()["format"] != STATE_FORMAT:
                raise UserError(f"{self._state} was written by a later version of denoised")
            trainer.restore({name: state.get_tensor(name) for name in state.keys()})  # noqa: SIM118
            return float(state.metadata()["seconds"])

    def save(self, trainer: Trainer, seconds: float) -> None:
        metadata = {"format": STATE_FORMAT, "seconds": str(seconds)}
        write_whole(self._state, safetensors.torch.save(trainer.state(), metadata))
        if self._has_model:  # The rest stays as it is, with any edits to it.
            checkpoints.save_weights(trainer.average, self.path)
        else:
            checkpoints.save(trainer.checkpoint, self.path)
        write_whole(self.path / "loss.png", loss_plot(trainer.losses))
        write_whole(self.path / "samples" / f"{len(trainer.losses):07}.png", _samples(trainer))


@torch.no_grad()
def _samples(trainer: Trainer) -> bytes:
    """The same seeds each time; with up to ten classes, a column for each."""
    model = trainer.checkpoint
    _, height, width = model.shape
    columns = len(model.classes) if 4 <= len(model.classes) <= 10 else 6
    count = min(4 * columns, max(_SHEET_PIXELS // (height * width), 4))
    pipeline = Pipeline.untuned(model, batch=trainer.plan.flags.batch // processes.count())  # It is known to fit.
    recipe = pipeline.recipe(pipeline.samplers.table(SAFE_SAMPLER, _SHEET_STEPS))
    return sheet(torch.cat(list(pipeline.denoise(recipe, range(count)))), min(columns, count))
