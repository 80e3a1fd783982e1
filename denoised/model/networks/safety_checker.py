"""Stable Diffusion's safety checker: how near a picture's CLIP embedding lies to each of some concepts."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from denoised.pictures import png

CONCEPTS, SPECIAL_CONCEPTS = 17, 3
SPECIAL_MARGIN = 0.01  # Near a special concept, every threshold is this much lower.
CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class SafetyChecker(nn.Module):
    def __init__(self, vision_model: Any, width: int) -> None:
        """`vision_model` is transformers' `CLIPVisionModel`."""
        super().__init__()
        self.vision_model = vision_model
        self.visual_projection = nn.Linear(vision_model.config.hidden_size, width, bias=False)
        self.concept_embeds = nn.Parameter(torch.empty(CONCEPTS, width))
        self.concept_embeds_weights = nn.Parameter(torch.empty(CONCEPTS))
        self.special_care_embeds = nn.Parameter(torch.empty(SPECIAL_CONCEPTS, width))
        self.special_care_embeds_weights = nn.Parameter(torch.empty(SPECIAL_CONCEPTS))

    def withholds(self, pixels: np.ndarray) -> bool:
        """For one (H, W, C) picture."""
        embedding = self.visual_projection(self.vision_model(self._input(pixels)).pooler_output)
        is_special = _exceeds(embedding, self.special_care_embeds, self.special_care_embeds_weights)
        return _exceeds(embedding, self.concept_embeds, self.concept_embeds_weights - SPECIAL_MARGIN * is_special)

    def _input(self, pixels: np.ndarray) -> Tensor:
        """As CLIP's processor has it: the shorter side to size, and then the middle."""
        picture, side = png.image_of(pixels).convert("RGB"), self.vision_model.config.image_size
        width, height = (int(side * length / min(picture.size)) for length in picture.size)
        left, top = (width - side) // 2, (height - side) // 2
        square = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
        values = (np.asarray(square) / 255 - CLIP_MEAN) / CLIP_DEVIATION
        return torch.from_numpy(values.transpose(2, 0, 1)[None].astype(np.float32)).to(self.concept_embeds.device)


def _exceeds(embedding: Tensor, concepts: Tensor, thresholds: Tensor) -> bool:
    """In thousandths, as diffusers rounds them."""
    return bool(((F.cosine_similarity(embedding, concepts) - thresholds).round(decimals=3) > 0).any())
