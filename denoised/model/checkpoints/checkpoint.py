"""A model's weights and settings, and the fingerprint that identifies them."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from denoised.model.checkpoints import weights
from denoised.model.checkpoints.metadata import Metadata
from denoised.model.diffusion.schedule import Schedule
from denoised.model.networks.autoencoder import Autoencoder
from denoised.model.networks.safety_checker import SafetyChecker
from denoised.model.networks.text_encoder import TextEncoder
from denoised.model.networks.unet import UNet


@dataclass(frozen=True, eq=False)
class Checkpoint:
    unet: UNet
    schedule: Schedule
    metadata: Metadata
    folder: Path | None = None
    autoencoder: Autoencoder | None = None  # For a U-Net that works on latents.
    text_encoder: TextEncoder | None = None
    safety_checker: SafetyChecker | None = None
    stored_unet: weights.StoredTensors | None = None  # For a U-Net with deferred layers.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a picture: (channels, height, width)."""
        if self.autoencoder is None:
            return self.state_shape
        (_, height, width), config = self.state_shape, self.autoencoder.config
        return config.out_channels, height * config.stride, width * config.stride

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """Of what the network denoises."""
        return self.unet.config.image_shape

    @property
    def stride(self) -> int:
        """Pixels along each side of one cell of a state."""
        return self.autoencoder.config.stride if self.autoencoder else 1

    @property
    def device(self) -> torch.device:
        return self.unet.device

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes or tuple(map(str, range(self.unet.config.num_class_embeds or 0)))

    @property
    def null_label(self) -> int | None:
        """The embedding that stands for no class, which guidance steers away from."""
        return len(self.classes) if (self.unet.config.num_class_embeds or 0) > len(self.classes) else None

    @cached_property
    def fingerprint(self) -> str:
        """Covers what decides pixels: not file formats, names, or the defaults that a job has resolved."""
        metadata = self.metadata.model_dump(include={"bit_depth", "value_range"})
        text = {"text": self.text_encoder.digest, "checked": bool(self.safety_checker)} if self.text_encoder else {}
        return self._digest(metadata | {"classes": len(self.classes)} | text)

    @cached_property
    def first_fingerprint(self) -> str:
        """As version 1 of the stored formats has it, where class names and default guidance count too."""
        return self._digest(
            self.metadata.model_dump(exclude={"sampler", "steps", "safety_checker"}, exclude_defaults=True)
        )

    def _digest(self, metadata: dict[str, Any]) -> str:
        digest = hashlib.sha256()
        networks = [self.stored_unet or weights.export(self.unet)]
        networks += [weights.export(self.autoencoder)] if self.autoencoder else []
        configs = [self.unet.settings, self.schedule, *([self.autoencoder.config] if self.autoencoder else [])]
        for document in (*(config.model_dump(exclude_defaults=True) for config in configs), metadata):
            digest.update(json.dumps(document, sort_keys=True).encode())
        for tensors in networks:
            for content in weights.contents(tensors):
                digest.update(content)
        return digest.hexdigest()[:16]
