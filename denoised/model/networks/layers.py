"""The networks' parts. Attribute names are those of diffusers' checkpoints."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Resample = Callable[[Tensor], Tensor]


class Norm(nn.GroupNorm):
    """Group normalisation with what surrounds it in a residual block, so that it can be fused as one."""

    columns: slice | None = None  # Of the condition, if the U-Net has given this norm a scale and shift of its own.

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


def own_modulation(norm: Norm, condition: Tensor | None) -> Tensor | None:
    return condition[:, norm.columns] if norm.columns and condition is not None else None


class BlockSettings(NamedTuple):
    """What the blocks of one network share."""

    groups: int | None  # Of each norm. None is a quarter of its channels, up to 32.
    eps: float
    head_width: int | None = None  # None is one head.
    embedding_width: int | None = None  # None for a network with no conditioning.
    modulates: bool = False  # Whether conditioning scales and shifts, or is added.
    dropout: float = 0.0

    def norm(self, channels: int) -> Norm:
        return Norm(self.groups or min(channels // 4, 32), channels, self.eps)


class Resnet(nn.Module):
    """A residual block. In a U-Net, it is conditioned by its own slice of the time projections."""

    def __init__(
        self,
        settings: BlockSettings,
        inputs: int,
        outputs: int,
        resample: Resample | None = None,
        divisor: float = 1,
        projects: bool = False,
    ) -> None:
        """With `projects`, the shortcut has a convolution even where the channels would not need one."""
        super().__init__()
        self.resample, self.divisor, self.modulates = resample, divisor, settings.modulates
        self.columns = slice(0)  # Set by the U-Net.
        self.norm1 = settings.norm(inputs)
        self.conv1: nn.Module = nn.Conv2d(inputs, outputs, 3, padding=1)
        width = settings.embedding_width
        self.time_emb_proj = nn.Linear(width, outputs * (2 if self.modulates else 1)) if width else nn.Identity()
        self.norm2 = settings.norm(outputs)
        self.dropout = nn.Dropout(settings.dropout)
        self.conv2: nn.Module = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if projects or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        h = self.norm1(x, modulation=own_modulation(self.norm1, condition))
        if self.resample:
            x, h = self.resample(x), self.resample(h)
        h, time = self.conv1(h), None if condition is None else condition[:, self.columns]
        h = self.norm2(h, None, time) if self.modulates else self.norm2(h, time, own_modulation(self.norm2, condition))
        h = self.conv2(self.dropout(h)) + self.conv_shortcut(x)
        return h if self.divisor == 1 else h / self.divisor


class Attention(nn.Module):
    """Self-attention over pixels, with one projection for queries, keys and values."""

    def __init__(self, settings: BlockSettings, channels: int, norm: Norm | None, divisor: float = 1) -> None:
        super().__init__()
        head_width = settings.head_width or channels
        self.heads, self.divisor = channels // head_width, divisor
        self.attend: Attend = F.scaled_dot_product_attention
        self.group_norm = norm
        self.to_qkv = nn.Linear(channels, 3 * self.heads * head_width)
        self.to_out = nn.Sequential(nn.Linear(self.heads * head_width, channels))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        norm = self.group_norm
        h = norm(x, modulation=own_modulation(norm, condition), silu=False) if norm else x
        pixels = h.permute(0, 2, 3, 1).flatten(1, 2)
        q, k, v = self.to_qkv(pixels).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        pixels = self.to_out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        h = x + pixels.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return h if self.divisor == 1 else h / self.divisor


class NoAttention(nn.Module):
    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return x


class ResolutionBlock(nn.Module):
    """Residual blocks at one resolution, each with its attention if the level has any."""

    def __init__(self, settings: BlockSettings, kind: str, inputs: list[int], width: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Resnet(settings, channels, width) for channels in inputs)
        self.attentions = nn.ModuleList(
            Attention(settings, width, settings.norm(width)) if kind.startswith("Attn") else NoAttention()
            for _ in inputs
        )


class Middle(nn.Module):
    def __init__(
        self,
        settings: BlockSettings,
        width: int,
        attends: bool,
        attention_groups: int | None = None,
        divisor: float = 1,
    ) -> None:
        super().__init__()
        # With scale-shift conditioning, diffusers leaves this attention unnormalised unless told otherwise.
        is_normalised = attention_groups or not settings.modulates
        norm = settings._replace(groups=attention_groups or settings.groups).norm(width) if is_normalised else None
        self.resnets = nn.ModuleList(Resnet(settings, width, width, divisor=divisor) for _ in range(2))
        self.attentions = nn.ModuleList([Attention(settings, width, norm, divisor) if attends else NoAttention()])

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.resnets[1](self.attentions[0](self.resnets[0](x, condition), condition), condition)


class Downsample(nn.Module):
    def __init__(self, channels: int, padding: int) -> None:
        super().__init__()
        self.pads_one_side = padding == 0
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=padding)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.pads_one_side else x)


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.conv(doubled(x))


class TimeEmbedding(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(features, width), nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(features)))


def sinusoids(timesteps: Tensor, count: int, freq_shift: float, cosines_first: bool) -> Tensor:
    """Vaswani et al. 2017."""
    half, odd = divmod(count, 2)
    ranks = torch.arange(half, dtype=torch.float32, device=timesteps.device)
    log_period = 9.210340371976184  # ln 10,000
    angles = timesteps[:, None] * torch.exp(-log_period * ranks / (half - freq_shift))
    waves = [angles.cos(), angles.sin()] if cosines_first else [angles.sin(), angles.cos()]
    return F.pad(torch.cat(waves, dim=1), (0, odd))


def halved(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2)


def doubled(x: Tensor) -> Tensor:
    """Each pixel as four."""
    if not (x.requires_grad and torch.compiler.is_compiling()):
        return F.interpolate(x, scale_factor=2.0)
    # In torch 2.13, the compiled gradient of `interpolate` is zero for a 4×4 map in bf16.
    n, channels, height, width = x.shape
    repeated = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(n, height, 2, width, 2, channels)
    return repeated.reshape(n, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
