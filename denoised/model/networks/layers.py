"""The U-Net's parts. Attribute names are those of diffusers' checkpoints."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.unet_config import Architecture


class Norm(nn.GroupNorm):
    """Group normalisation with what surrounds it in a residual block, so that it can be fused as one."""

    def forward(
        self, x: Tensor, offset: Tensor | None = None, modulation: Tensor | None = None, silu: bool = True
    ) -> Tensor:
        """`offset` (N, C) is added first; `modulation` (N, 2C) scales and shifts the result."""
        if offset is not None:
            x = x + offset[:, :, None, None].to(x.dtype)
        x = super().forward(x)
        if modulation is not None:
            scale, shift = modulation[:, :, None, None].to(x.dtype).chunk(2, dim=1)
            x = x * (1 + scale) + shift
        return F.silu(x) if silu else x


class Resnet(nn.Module):
    """A residual block, conditioned by its own slice of the U-Net's time projections."""

    def __init__(
        self,
        config: Architecture,
        inputs: int,
        outputs: int,
        resample: Literal["up", "down"] | None = None,
        divisor: float = 1,
    ) -> None:
        super().__init__()
        self.resample, self.divisor = resample, divisor
        self.modulates = config.resnet_time_scale_shift == "scale_shift"
        self.columns = slice(0)  # Set by the U-Net.
        self.norm1 = Norm(config.norm_num_groups, inputs, config.norm_eps)
        self.conv1: nn.Module = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time_emb_proj = nn.Linear(embedding_width(config), outputs * (2 if self.modulates else 1))
        self.norm2 = Norm(config.norm_num_groups, outputs, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)
        self.conv2: nn.Module = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.norm1(x)
        if self.resample == "up":
            x, h = _doubled(x), _doubled(h)
        elif self.resample == "down":
            x, h = F.avg_pool2d(x, 2), F.avg_pool2d(h, 2)
        h, time = self.conv1(h), condition[:, self.columns]
        h = self.norm2(h, modulation=time) if self.modulates else self.norm2(h, offset=time)
        h = self.conv2(self.dropout(h)) + self.conv_shortcut(x)
        return h if self.divisor == 1 else h / self.divisor


class Attention(nn.Module):
    """Self-attention over pixels, with one projection for queries, keys and values."""

    def __init__(self, config: Architecture, channels: int, groups: int | None, divisor: float = 1) -> None:
        super().__init__()
        head_width = config.attention_head_dim or channels
        self.heads, self.divisor = channels // head_width, divisor
        self.attend: Callable[[Tensor, Tensor, Tensor], Tensor] = F.scaled_dot_product_attention
        self.group_norm = Norm(groups, channels, config.norm_eps) if groups else None
        self.to_qkv = nn.Linear(channels, 3 * self.heads * head_width)
        self.to_out = nn.Sequential(nn.Linear(self.heads * head_width, channels))

    def forward(self, x: Tensor) -> Tensor:
        h = self.group_norm(x, silu=False) if self.group_norm else x
        pixels = h.permute(0, 2, 3, 1).flatten(1, 2)
        q, k, v = self.to_qkv(pixels).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        pixels = self.to_out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        h = x + pixels.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return h if self.divisor == 1 else h / self.divisor


class Downsample(nn.Module):
    def __init__(self, channels: int, padding: int) -> None:
        super().__init__()
        self.pads_one_side = padding == 0
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=padding)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.pads_one_side else x)


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.conv(_doubled(x))


class TimeEmbedding(nn.Module):
    """Sinusoids of the timestep (Vaswani et al. 2017) through a two-layer network."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        self.linear_1 = nn.Linear(config.block_out_channels[0], embedding_width(config))
        self.linear_2 = nn.Linear(embedding_width(config), embedding_width(config))

    def forward(self, timesteps: Tensor) -> Tensor:
        half, odd = divmod(self.linear_1.in_features, 2)
        ranks = torch.arange(half, dtype=torch.float32, device=timesteps.device)
        log_period = 9.210340371976184  # ln 10,000
        angles = timesteps[:, None] * torch.exp(-log_period * ranks / (half - self.config.freq_shift))
        waves = [angles.cos(), angles.sin()] if self.config.flip_sin_to_cos else [angles.sin(), angles.cos()]
        return self.linear_2(F.silu(self.linear_1(F.pad(torch.cat(waves, dim=1), (0, odd)))))


def _doubled(x: Tensor) -> Tensor:
    """Each pixel as four."""
    if not (x.requires_grad and torch.compiler.is_compiling()):
        return F.interpolate(x, scale_factor=2.0)
    # In torch 2.13, the compiled gradient of `interpolate` is zero for a 4×4 map in bf16.
    n, channels, height, width = x.shape
    repeated = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(n, height, 2, width, 2, channels)
    return repeated.reshape(n, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def embedding_width(config: Architecture) -> int:
    return config.time_embedding_dim or 4 * config.block_out_channels[0]
