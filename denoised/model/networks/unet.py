"""The U-Net of Ho et al. 2020, with the variations that diffusers' `UNet2DModel` checkpoints use."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from denoised.model.networks.layers import (
    BlockSettings,
    Downsample,
    Middle,
    Norm,
    Resnet,
    ResolutionBlock,
    TimeEmbedding,
    Upsample,
    doubled,
    halved,
    own_modulation,
    sinusoids,
)
from denoised.model.networks.unet_config import Architecture
from denoised.model.transfers import upload

# From the settings, the block's kind, each resnet's input channels, the width, and whether it is the last.
MakeBlock = Callable[[BlockSettings, str, list[int], int, bool], nn.Module]


class DownBlock(ResolutionBlock):
    def __init__(
        self, config: Architecture, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool
    ) -> None:
        super().__init__(settings, kind, inputs, width)
        self.downsamplers = nn.ModuleList()
        if not last:
            self.downsamplers.append(
                Resnet(settings, width, width, halved)
                if _resamples_by_resnet(kind, config.downsample_type)
                else Downsample(width, config.downsample_padding)
            )

    def forward(self, x: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            skips.append(x := attention(resnet(x, condition), condition))
        for downsample in self.downsamplers:
            skips.append(x := downsample(x, condition))
        return x


class UpBlock(ResolutionBlock):
    def __init__(
        self, config: Architecture, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool
    ) -> None:
        super().__init__(settings, kind, inputs, width)
        self.upsamplers = nn.ModuleList()
        if not last:
            self.upsamplers.append(
                Resnet(settings, width, width, doubled)
                if _resamples_by_resnet(kind, config.upsample_type)
                else Upsample(width)
            )

    def forward(self, x: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = attention(resnet(torch.cat([x, skips.pop()], dim=1), condition), condition)
        for upsample in self.upsamplers:
            x = upsample(x, condition)
        return x


class UNet(nn.Module):
    """`condition` depends on timestep and class alone, so a server computes it once for many `forward`s."""

    has_few_conditions = True  # So that they are worth caching.

    def __init__(self, config: Architecture, down: MakeBlock | None = None, up: MakeBlock | None = None) -> None:
        super().__init__()
        self.config = config
        down, up = down or partial(DownBlock, config), up or partial(UpBlock, config)
        settings = BlockSettings(
            groups=config.norm_num_groups,
            eps=config.norm_eps,
            head_width=config.attention_head_dim,
            embedding_width=config.embedding_width,
            modulates=config.resnet_time_scale_shift == "scale_shift",
            dropout=config.dropout,
        )
        widths, last = config.block_out_channels, len(config.block_out_channels) - 1
        self.time_embedding = TimeEmbedding(widths[0], config.embedding_width)
        classes = config.num_class_embeds
        self.class_embedding = nn.Embedding(classes, config.embedding_width) if classes else None
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        self.down_blocks = nn.ModuleList()
        skips = [widths[0]]
        for level, (kind, width) in enumerate(zip(config.down_block_types, widths, strict=True)):
            inputs = [skips[-1]] + [width] * (config.layers_per_block - 1)
            self.down_blocks.append(down(settings, kind, inputs, width, level == last))
            skips += [width] * (config.layers_per_block + (level != last))

        self.mid_block = (
            Middle(
                settings, widths[-1], config.add_attention, config.attn_norm_num_groups, config.mid_block_scale_factor
            )
            if config.mid_block_type
            else None
        )

        self.up_blocks = nn.ModuleList()
        below = widths[-1]
        for level, (up_kind, width) in enumerate(zip(config.up_block_types, widths[::-1], strict=True)):
            inputs = [channels + skips.pop() for channels in [below] + [width] * config.layers_per_block]
            self.up_blocks.append(up(settings, up_kind, inputs, width, level == last))
            below = width

        self.conv_norm_out = settings.norm(widths[0])
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

        self._resnets = [module for module in self.modules() if isinstance(module, Resnet)]
        column = 0
        for resnet in self._resnets:
            resnet.columns = slice(
                column, column := column + resnet.norm2.num_channels * (2 if resnet.modulates else 1)
            )
        self.time_columns, self.norm_columns = column, 0
        self.fixed_columns = 0  # After those; tuning leaves them alone.

    def modulate_norms(self) -> None:
        """Widen the condition by a scale and shift for every norm that has none. They are zero until adjusted."""
        modulated = {resnet.norm2 for resnet in self._resnets if resnet.modulates}
        column = self.time_columns
        for norm in self.modules():
            if isinstance(norm, Norm) and norm not in modulated:
                norm.columns = slice(column, column := column + 2 * norm.num_channels)
        self.norm_columns = column - self.time_columns

    @property
    def settings(self) -> BaseModel:
        """All that decides its shape."""
        return self.config

    @property
    def device(self) -> torch.device:
        return self.conv_norm_out.weight.device

    def small_blocks(self, height: int) -> list[str]:
        """The names of those whose maps are lower than this, at the network's own size."""
        levels = len(self.down_blocks)
        small = [level for level in range(levels) if self.config.image_shape[1] >> level < height]
        names = [name for level in small for name in (f"down_blocks.{level}", f"up_blocks.{levels - 1 - level}")]
        return [*names, "mid_block"] if small else []

    def condition(self, timesteps: Tensor, labels: Tensor) -> Tensor:
        """Every block's time projection side by side: (N,), (N,) -> (N, columns)."""
        return self._projections(self._with_class(self.time_embedding(self._time_features(timesteps)), labels))

    def condition_of(self, timesteps: Tensor, conditions: Sequence[Hashable]) -> Tensor:
        """The same for a denoiser's conditions, which here are indices of classes."""
        return self.condition(timesteps, upload(np.array(conditions), timesteps.device))

    def any_condition(self) -> Hashable:
        """For trying the network out."""
        return 0

    def _time_features(self, timesteps: Tensor) -> Tensor:
        config = self.config
        return sinusoids(timesteps, config.block_out_channels[0], config.freq_shift, config.flip_sin_to_cos)

    def _with_class(self, embedding: Tensor, labels: Tensor) -> Tensor:
        return embedding + self.class_embedding(labels) if self.class_embedding else embedding

    def _projections(self, embedding: Tensor) -> Tensor:
        embedding = F.silu(embedding)
        projections = torch.cat([resnet.time_emb_proj(embedding) for resnet in self._resnets], dim=1)
        return F.pad(projections, (0, self.norm_columns))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """(N, C, H, W), (N, columns) -> (N, out_channels, H, W)."""
        x = self.conv_in(2 * x - 1 if self.config.center_input_sample else x)
        # Made channels-last here, because the layout of a one-channel input is ambiguous.
        skips = [x := x.contiguous(memory_format=torch.channels_last)]
        for level in self.down_blocks:
            x = level(x, condition, skips)
        if self.mid_block:
            x = self.mid_block(x, condition)
        for level in self.up_blocks:
            x = level(x, condition, skips)
        return self.conv_out(self.conv_norm_out(x, modulation=own_modulation(self.conv_norm_out, condition)))


def _resamples_by_resnet(kind: str, configured: str) -> bool:
    # In diffusers only the attention levels heed `downsample_type` and `upsample_type`.
    return kind.startswith("Resnet") or (kind.startswith("Attn") and configured == "resnet")
