"""The U-Net of Ho et al. 2020, with the variations that diffusers' `UNet2DModel` checkpoints use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.layers import (
    Attention,
    Downsample,
    Norm,
    Resnet,
    TimeEmbedding,
    Upsample,
    embedding_width,
)
from denoised.model.networks.unet_config import Architecture


class ResolutionBlock(nn.Module):
    """Residual blocks at one resolution, each with its attention if the level has any."""

    def __init__(self, config: Architecture, kind: str, inputs: list[int], width: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Resnet(config, channels, width) for channels in inputs)
        self.attentions = nn.ModuleList(
            Attention(config, width, config.norm_num_groups) if kind.startswith("Attn") else nn.Identity()
            for _ in inputs
        )


class DownBlock(ResolutionBlock):
    def __init__(self, config: Architecture, kind: str, inputs: int, width: int, last: bool) -> None:
        super().__init__(config, kind, [inputs] + [width] * (config.layers_per_block - 1), width)
        self.downsamplers = nn.ModuleList()
        if not last:
            self.downsamplers.append(
                Resnet(config, width, width, "down")
                if _resamples_by_resnet(kind, config.downsample_type)
                else Downsample(width, config.downsample_padding)
            )

    def forward(self, x: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            skips.append(x := attention(resnet(x, condition)))
        for downsample in self.downsamplers:
            skips.append(x := downsample(x, condition))
        return x


class UpBlock(ResolutionBlock):
    def __init__(self, config: Architecture, kind: str, inputs: list[int], width: int, last: bool) -> None:
        super().__init__(config, kind, inputs, width)
        self.upsamplers = nn.ModuleList()
        if not last:
            self.upsamplers.append(
                Resnet(config, width, width, "up")
                if _resamples_by_resnet(kind, config.upsample_type)
                else Upsample(width)
            )

    def forward(self, x: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = attention(resnet(torch.cat([x, skips.pop()], dim=1), condition))
        for upsample in self.upsamplers:
            x = upsample(x, condition)
        return x


class Middle(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        width, divisor = config.block_out_channels[-1], config.mid_block_scale_factor
        # With scale-shift conditioning, diffusers leaves this attention unnormalised unless told otherwise.
        usual_groups = config.norm_num_groups if config.resnet_time_scale_shift == "default" else None
        groups = config.attn_norm_num_groups or usual_groups
        self.resnets = nn.ModuleList(Resnet(config, width, width, divisor=divisor) for _ in range(2))
        self.attentions = nn.Sequential(
            Attention(config, width, groups, divisor) if config.add_attention else nn.Identity()
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.resnets[1](self.attentions(self.resnets[0](x, condition)), condition)


class UNet(nn.Module):
    """`condition` depends on timestep and class alone, so a server computes it once for many `forward`s."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        widths, last = config.block_out_channels, len(config.block_out_channels) - 1
        self.time_embedding = TimeEmbedding(config)
        classes = config.num_class_embeds
        self.class_embedding = nn.Embedding(classes, embedding_width(config)) if classes else None
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        self.down_blocks = nn.ModuleList()
        skips = [widths[0]]
        for level, (kind, width) in enumerate(zip(config.down_block_types, widths, strict=True)):
            self.down_blocks.append(DownBlock(config, kind, skips[-1], width, level == last))
            skips += [width] * (config.layers_per_block + (level != last))

        self.mid_block = Middle(config) if config.mid_block_type else None

        self.up_blocks = nn.ModuleList()
        below = widths[-1]
        for level, (up_kind, width) in enumerate(zip(config.up_block_types, widths[::-1], strict=True)):
            inputs = [channels + skips.pop() for channels in [below] + [width] * config.layers_per_block]
            self.up_blocks.append(UpBlock(config, up_kind, inputs, width, level == last))
            below = width

        self.conv_norm_out = Norm(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

        self._resnets = [module for module in self.modules() if isinstance(module, Resnet)]
        column = 0
        for resnet in self._resnets:
            resnet.columns = slice(column, column := column + resnet.time_emb_proj.out_features)

    def condition(self, timesteps: Tensor, labels: Tensor) -> Tensor:
        """Every block's time projection side by side: (N,), (N,) -> (N, columns)."""
        embedding = self.time_embedding(timesteps)
        if self.class_embedding:
            embedding = embedding + self.class_embedding(labels)
        embedding = F.silu(embedding)
        return torch.cat([resnet.time_emb_proj(embedding) for resnet in self._resnets], dim=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """(N, C, H, W), (N, columns) -> (N, out_channels, H, W)."""
        x = self.conv_in(2 * x - 1 if self.config.center_input_sample else x)
        # Fields for here, because the layout of a one-channel input is ambiguous.
        skips = [x := x.contiguous(memory_format=torch.channels_last)]
        for level in self.down_blocks:
            x = level(x, condition, skips)
        if self.mid_block:
            x = self.mid_block(x, condition)
        for level in self.up_blocks:
            x = level(x, condition, skips)
        return self.conv_out(self.conv_norm_out(x))


def _resamples_by_resnet(kind: str, configured: str) -> bool:
    # In diffusers only the attention levels heed `downsample_type` and `upsample_type`.
    return kind.startswith("Resnet") or (kind.startswith("Attn") and configured == "resnet")
