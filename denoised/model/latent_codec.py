"""The codec of a latent model: an autoencoder."""

import logging
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.codec import Decoded, PixelCodec, to_pixels
from denoised.model.networks.autoencoder import Autoencoder
from denoised.model.networks.cpu_forms import adapt_to_cpu
from denoised.model.networks.fusion import fused
from denoised.model.runtime.devices import keep_large_blocks
from denoised.model.runtime.runner import TOLERANCE, relative_distance

log = logging.getLogger(__name__)

PROBE_SIDE = 16  # In latent cells.
BLURRED_SIDE = 8


class LatentCodec:
    """It takes one picture at a time, so that a picture's bits never depend on a batch, and memory stays small."""

    is_lossless = False

    def __init__(
        self,
        autoencoder: Autoencoder,
        state_shape: tuple[int, int, int],
        pixels: PixelCodec,
        precision: str,
        blurs_previews: bool,
    ) -> None:
        """`blurs_previews` is for a model whose finished pictures may be withheld."""
        self.state_shape, self._pixels, self._device = state_shape, pixels, pixels.device
        self._autoencoder, self._stride = autoencoder.to(self._device), autoencoder.config.stride
        self._precision, self._blurs_previews = precision, blurs_previews

    def encode(self, pixels: np.ndarray) -> Tensor:
        return torch.cat([self._autoencoder.encode(picture[None]) for picture in self._pixels.encode(pixels)])

    def encode_mask(self, mask: np.ndarray) -> Tensor:
        """A cell is repainted if any of its pixels is."""
        return F.max_pool2d(self._pixels.encode_mask(mask).float(), self._stride) > 0

    def decode(self, states: Tensor) -> Decoded:
        return self._pixels.decode(torch.cat([self._run(self._decoder, state[None]) for state in states]))

    def preview(self, states: Tensor) -> np.ndarray:
        states = states.cpu()
        if self._blurs_previews:
            coarse = F.adaptive_avg_pool2d(states, BLURRED_SIDE)
            states = F.interpolate(coarse, states.shape[2:], mode="bilinear")
        cells = np.insert(states.numpy(), 0, 1, axis=1)
        colours = to_pixels(np.einsum("nlhw,lc->nchw", cells, self._colours), self._pixels.bit_depth)
        return colours.repeat(self._stride, axis=1).repeat(self._stride, axis=2)

    @cached_property
    def _decoder(self) -> nn.Module:
        """Never in fp16, which some autoencoders overflow."""
        keep_large_blocks(self._device)
        plain = self._autoencoder.decoder
        precision, dtype = ("bf16", torch.bfloat16) if self._precision == "bf16" else ("fp32", torch.float32)
        faster = fused(plain, dtype)
        adapt_to_cpu(faster)
        distance = relative_distance(self._run(faster, self._probe), self._run(plain, self._probe))
        if distance <= TOLERANCE[precision]:
            return faster
        log.warning("not using the fused %s decoder: it is %.1f%% off fp32", precision, 100 * distance)
        return plain

    @cached_property
    def _colours(self) -> np.ndarray:
        """The affine map from a cell to the mean colour of its pixels, by least squares on the probe."""
        means = F.avg_pool2d(self._run(self._autoencoder.decoder, self._probe), self._stride)
        cells, colours = (planes[0].flatten(1).T.cpu().numpy() for planes in (self._probe, means))
        return np.linalg.lstsq(np.insert(cells, 0, 1, axis=1), colours)[0]

    @cached_property
    def _probe(self) -> Tensor:
        """Patches of 2×2 equal cells, since the latents of pictures are smoother than noise."""
        side = PROBE_SIDE // 2
        patches = torch.randn(1, self.state_shape[0], side, side, generator=torch.Generator().manual_seed(0))
        return F.interpolate(patches, scale_factor=2.0).to(self._device)

    def _run(self, decoder: nn.Module, states: Tensor) -> Tensor:
        dtype = next(decoder.parameters()).dtype
        return decoder(self._autoencoder.decoder_input(states).to(dtype)).float()
