"""The codec of a latent model: an autoencoder."""

import logging
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.codec import Decoding, PixelCodec, to_pixels
from denoised.model.networks.autoencoder import Autoencoder
from denoised.model.networks.cpu_form import cpu_form
from denoised.model.networks.fusion import fused
from denoised.model.networks.kernels import Kernels
from denoised.model.runtime.devices import DTYPES, keep_large_blocks, release_freed_memory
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
        kernels: Kernels | None,
        blurs_previews: bool,
    ) -> None:
        """`blurs_previews` is for a model whose finished pictures may be withheld."""
        self.state_shape, self._pixels, self._device = state_shape, pixels, pixels.device
        self._autoencoder, self._stride = autoencoder.to(self._device), autoencoder.config.stride
        self._precision = "bf16" if precision == "bf16" else "fp32"  # Never fp16, which some autoencoders overflow.
        self._kernels, self._blurs_previews = kernels, blurs_previews
        self._last_shape = torch.Size(state_shape)
        keep_large_blocks(self._device)

        probe = _probe(state_shape[0]).to(self._device)
        latents = autoencoder.decoder_input(probe)
        self._probe_picture = autoencoder.decoder(latents)
        self._decoder = self._faster("decoder", autoencoder.decoder, latents, self._probe_picture)
        self._colours = _colour_map(probe, F.avg_pool2d(self._probe_picture, self._stride))

    def encode(self, pixels: np.ndarray) -> Tensor:
        return torch.cat(
            [self._autoencoder.states_of(self._encoder(one)) for one in self._pixels.encode(pixels).split(1)]
        )

    def encode_mask(self, mask: np.ndarray) -> Tensor:
        """A cell is repainted if any of its pixels is."""
        return F.max_pool2d(self._pixels.encode_mask(mask).float(), self._stride) > 0

    def decode(self, states: Tensor) -> Decoding:
        if states.is_cpu and states.shape[1:] != self._last_shape:  # Blocks kept for one size seldom fit another.
            release_freed_memory(self._device)
        self._last_shape = states.shape[1:]
        pictures = [self._decoder(self._autoencoder.decoder_input(state)) for state in states.split(1)]
        return self._pixels.decode(torch.cat(pictures))

    def preview(self, states: Tensor) -> np.ndarray:
        states = states.cpu()
        if self._blurs_previews:
            coarse = F.adaptive_avg_pool2d(states, BLURRED_SIDE)
            states = F.interpolate(coarse, states.shape[2:], mode="bilinear")
        cells = np.insert(states.numpy(), 0, 1, axis=1)
        colours = to_pixels(np.einsum("nlhw,lc->nchw", cells, self._colours), self._pixels.bit_depth)
        return colours.repeat(self._stride, axis=1).repeat(self._stride, axis=2)

    @cached_property
    def _encoder(self) -> nn.Module:
        """Only edits need it."""
        plain, picture = self._autoencoder.encoder, self._probe_picture.clamp(-1, 1)
        return self._faster("encoder", plain, picture, plain(picture))

    def _faster(self, name: str, plain: nn.Module, probe: Tensor, expected: Tensor) -> nn.Module:
        dtype = DTYPES[self._precision]
        faster = cpu_form(plain, dtype, self._kernels) if self._kernels else fused(plain, dtype)
        distance = relative_distance(faster(probe), expected)
        if distance <= TOLERANCE[self._precision]:
            return faster
        log.warning("not using the %s %s: it is %.1f%% off fp32", self._precision, name, 100 * distance)
        return plain


def _probe(channels: int) -> Tensor:
    """Patches of 2×2 equal cells, since the latents of pictures are smoother than noise."""
    patches = torch.randn(1, channels, PROBE_SIDE // 2, PROBE_SIDE // 2, generator=torch.Generator().manual_seed(0))
    return F.interpolate(patches, scale_factor=2.0)


def _colour_map(state: Tensor, mean_colours: Tensor) -> np.ndarray:
    """The affine map from a cell to the mean colour of its pixels, by least squares."""
    cells, colours = (planes[0].flatten(1).T.cpu().numpy() for planes in (state, mean_colours))
    return np.linalg.lstsq(np.insert(cells, 0, 1, axis=1), colours)[0]
