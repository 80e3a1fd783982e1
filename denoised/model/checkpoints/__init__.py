"""Models as files: the Hub, diffusers' folders, and our metadata."""

from denoised.model.checkpoints.checkpoint import Checkpoint
from denoised.model.checkpoints.folder import SAVED_WEIGHTS, load, save, save_weights
from denoised.model.checkpoints.metadata import Metadata

__all__ = ["SAVED_WEIGHTS", "Checkpoint", "Metadata", "load", "save", "save_weights"]
