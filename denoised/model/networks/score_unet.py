"""NCSN++ (Song et al. 2021, appendix H), as diffusers' `UNet2DModel` holds the published score-SDE checkpoints.

It was trained on y = x₀ + σ z with pictures from 0 to 1, and its output over σ is the score. Here it takes and
gives what every other network does: states at unit scale of pictures from −1 to 1, and ε.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.layers import Attention, BlockSettings, Resnet, TimeEmbedding
from denoised.model.networks.unet import UNet
from denoised.model.networks.unet_config import Architecture

RESIDUAL_DIVISOR = math.sqrt(2)
ATTENTION_GROUPS = 32


class SkipDownBlock(nn.Module):
    """After halving, it adds the input picture at that size."""

    def __init__(self, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool) -> None:
        super().__init__()
        settings = settings._replace(groups=None)
        self.resnets = nn.ModuleList(Resnet(settings, channels, width, divisor=RESIDUAL_DIVISOR) for channels in inputs)
        self.attentions = nn.ModuleList(_attention(settings, kind, width) for _ in inputs)
        self.resnet_down = None if last else Resnet(settings, width, width, fir_halved, RESIDUAL_DIVISOR, projects=True)
        self.skip_conv = nn.Identity() if last else nn.Conv2d(3, width, 1)

    def forward(self, x: Tensor, picture: Tensor, condition: Tensor, skips: list[Tensor]) -> tuple[Tensor, Tensor]:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            skips.append(x := attention(resnet(x, condition)))
        if self.resnet_down:
            picture = fir_halved(picture)
            skips.append(x := self.resnet_down(x, condition) + self.skip_conv(picture))
        return x, picture


class SkipUpBlock(nn.Module):
    """Before doubling, it adds its own share to the output."""

    def __init__(self, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool) -> None:
        super().__init__()
        settings = settings._replace(groups=None)
        self.resnets = nn.ModuleList(Resnet(settings, channels, width, divisor=RESIDUAL_DIVISOR) for channels in inputs)
        if kind.startswith("Attn"):  # In diffusers these have 32 groups, however few their channels.
            for resnet, channels in zip(self.resnets, inputs, strict=True):
                resnet.norm1 = settings._replace(groups=32).norm(channels)
        self.attentions = nn.Sequential(_attention(settings, kind, width))
        self.resnet_up = None if last else Resnet(settings, width, width, fir_doubled, RESIDUAL_DIVISOR, projects=True)
        self.skip_norm = nn.Identity() if last else settings.norm(width)
        self.skip_conv = nn.Identity() if last else nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, x: Tensor, output: Tensor, condition: Tensor, skips: list[Tensor]) -> tuple[Tensor, Tensor]:
        for resnet in self.resnets:
            x = resnet(torch.cat([x, skips.pop()], dim=1), condition)
        x = self.attentions(x)
        if not self.resnet_up:
            return x, output
        return self.resnet_up(x, condition), fir_doubled(output + self.skip_conv(self.skip_norm(x)))


class FourierFeatures(nn.Module):
    """Sinusoids of log σ at fixed random frequencies (Tancik et al. 2020)."""

    def __init__(self, frequencies: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(frequencies))

    def forward(self, log_sigmas: Tensor) -> Tensor:
        angles = log_sigmas[:, None] * self.weight * 2 * math.pi
        return torch.cat([angles.sin(), angles.cos()], dim=1)


class ScoreUNet(UNet):
    def __init__(self, config: Architecture, sigma_min: float, sigma_max: float, last_timestep: int) -> None:
        super().__init__(config, SkipDownBlock, SkipUpBlock)
        self._log_sigma_min, self._log_step = math.log(sigma_min), math.log(sigma_max / sigma_min) / last_timestep
        self.fixed_columns = 1
        self.time_proj = FourierFeatures(config.block_out_channels[0])
        self.time_embedding = TimeEmbedding(2 * config.block_out_channels[0], config.embedding_width)

    def condition(self, timesteps: Tensor, labels: Tensor) -> Tensor:
        """With one more column, for the state's scale."""
        log_sigmas = self._log_sigma_min + self._log_step * timesteps
        scales = torch.sqrt(1 + (2 * log_sigmas.exp()) ** 2)  # Our pictures have twice the range, and so twice the σ.
        embedding = self._with_class(self.time_embedding(self.time_proj(log_sigmas)), labels)
        return torch.cat([self._projections(embedding), scales[:, None]], dim=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        centred = x * condition[:, -1, None, None, None]
        picture = (centred if self.config.center_input_sample else (centred + 1) / 2).to(x.dtype)
        skips = [x := self.conv_in(picture).contiguous(memory_format=torch.channels_last)]
        for level in self.down_blocks:
            x, picture = level(x, picture, condition, skips)
        if self.mid_block:
            x = self.mid_block(x, condition)
        output = torch.zeros_like(picture)
        for level in self.up_blocks:
            x, output = level(x, output, condition, skips)
        return -(self.conv_out(self.conv_norm_out(x)) + output)


def fir_halved(x: Tensor) -> Tensor:
    """Filter by (1, 3, 3, 1) along each axis, and keep every other pixel."""
    x = x.permute(0, 2, 3, 1)
    for _ in range(2):
        padded = F.pad(x, (0, 0, 0, 0, 1, 1))
        first, second, third, fourth = (padded[:, row : row + x.shape[1] : 2] for row in range(4))
        x = ((first + fourth + 3 * (second + third)) / 8).transpose(1, 2)
    return x.permute(0, 3, 1, 2)


def fir_doubled(x: Tensor) -> Tensor:
    """Put zeros between the pixels, and filter likewise."""
    x = x.permute(0, 2, 3, 1)
    for _ in range(2):
        padded = F.pad(x, (0, 0, 0, 0, 1, 1))
        pairs = torch.stack([3 * x + padded[:, :-2], 3 * x + padded[:, 2:]], dim=2)
        x = (pairs.flatten(1, 2) / 4).transpose(1, 2)
    return x.permute(0, 3, 1, 2)


def _attention(settings: BlockSettings, kind: str, width: int) -> nn.Module:
    if not kind.startswith("Attn"):
        return nn.Identity()
    return Attention(settings, width, settings._replace(groups=ATTENTION_GROUPS).norm(width), RESIDUAL_DIVISOR)
