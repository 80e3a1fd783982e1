"""A text model's conditions: what its U-Net is shown of one job, worked out once for all its steps."""

import numpy as np
import torch
from torch import Tensor

from denoised.model.codec import Codec
from denoised.model.networks.text_encoder import TextEncoder
from denoised.model.networks.text_unet import Prompt, TextUNet


class Prompter:
    def __init__(self, unet: TextUNet, encoder: TextEncoder, codec: Codec) -> None:
        self._unet, self._encoder, self._codec = unet, encoder, codec

    def prompts(
        self,
        text: str,
        negative: str | None,
        is_guided: bool,
        picture_shape: tuple[int, int, int],
        source: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> tuple[Prompt, Prompt]:
        """What to draw, and what to steer away from. `source` and `mask` are a masked edit's pixels."""
        _, height, width = picture_shape
        planes = self._planes(picture_shape, source, mask) if self._unet.text_config.inpaints else None
        wanted = self._unet.prompt(self._encoder.encode(text), height, width, planes)
        if not is_guided:
            return wanted, wanted
        return wanted, self._unet.prompt(self._encoder.encode_negative(negative), height, width, planes)

    def _planes(self, shape: tuple[int, int, int], source: np.ndarray | None, mask: np.ndarray | None) -> Tensor:
        """The mask, and the picture with grey where it is to be repainted. With no mask, all of it is."""
        channels, height, width = shape
        if source is None or mask is None:
            source, mask = np.zeros((height, width, channels), np.uint8), np.ones((height, width, 1), np.uint8)
        grey = source.dtype.type(np.iinfo(source.dtype).max // 2 + 1)
        visible = self._codec.encode(np.where(mask > 0, grey, source)[None])[0]
        return torch.cat([self._codec.encode_mask(mask).float(), visible])
