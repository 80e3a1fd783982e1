"""The U-Net of Stable Diffusion and SDXL: ours, with transformers that attend to a prompt.

A row of its condition is the time projections, then every layer's keys and values, then any inpainting planes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from denoised.model.networks.layers import ResolutionBlock, TimeEmbedding, sinusoids
from denoised.model.networks.text_unet_config import SIZE_NUMBERS, TextArchitecture
from denoised.model.networks.transformer import CrossAttention, Transformer
from denoised.model.networks.unet import UNet


class EncodedText(NamedTuple):
    tokens: Tensor  # (tokens, width)
    pooled: Tensor | None  # (width,), for SDXL.


@dataclass(frozen=True, eq=False)
class Prompt:
    """A text model's condition: all that is the same at every step."""

    columns: Tensor
    embedding: Tensor | None  # Added to the time's.


class TextUNet(UNet):
    has_few_conditions = False

    def __init__(self, config: TextArchitecture, tokens: int) -> None:
        super().__init__(config.trunk())
        self.text_config, self._tokens = config, tokens
        self.conv_in = nn.Conv2d(config.in_channels, config.block_out_channels[0], 3, padding=1)
        inputs = config.projection_class_embeddings_input_dim if config.addition_embed_type else None
        self.add_embedding = TimeEmbedding(inputs, self.config.embedding_width) if inputs else None

        levels = range(len(config.block_out_channels))
        for blocks, kinds, order in [
            (self.down_blocks, config.down_block_types, levels),
            (self.up_blocks, config.up_block_types, levels[::-1]),
        ]:
            for block, kind, level in zip(cast(list[ResolutionBlock], blocks), kinds, order, strict=True):
                if kind.startswith("CrossAttn"):
                    block.attentions = nn.ModuleList(self._transformer(level) for _ in block.resnets)
        if self.mid_block:
            self.mid_block.attentions = nn.ModuleList([self._transformer(levels[-1])])

        self._attentions = [module for module in self.modules() if isinstance(module, CrossAttention)]
        column = self._resnets[-1].columns.stop
        for attention in self._attentions:
            attention.columns = slice(column, column := column + 2 * tokens * attention.width)
        self._planes_from = column

    @property
    def settings(self) -> BaseModel:
        return self.text_config

    def prompt(self, text: EncodedText, height: int, width: int, planes: Tensor | None = None) -> Prompt:
        """The size is in pixels. `planes` are an inpainting U-Net's further input channels."""
        columns = [part for attention in self._attentions for part in attention.keys_and_values(text.tokens)]
        embedding = None
        if self.add_embedding and text.pooled is not None:
            config, sizes = self.text_config, text.pooled.new_tensor([height, width, 0, 0, height, width])
            features = sinusoids(sizes, config.addition_time_embed_dim or 0, config.freq_shift, config.flip_sin_to_cos)
            embedding = self.add_embedding(torch.cat([text.pooled, features.flatten()]))
        return Prompt(torch.cat(columns if planes is None else [*columns, planes.flatten()]), embedding)

    def any_condition(self) -> Prompt:
        config, generator = self.text_config, torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(self.device)

        size_features = SIZE_NUMBERS * (config.addition_time_embed_dim or 0)
        pooled = noise(self.add_embedding.linear_1.in_features - size_features) if self.add_embedding else None
        channels, height, width = self.config.image_shape
        planes = noise(channels + 1, height, width) if config.inpaints else None
        return self.prompt(EncodedText(noise(self._tokens, config.cross_attention_dim), pooled), 512, 512, planes)

    def condition_of(self, timesteps: Tensor, conditions: Sequence[Hashable]) -> Tensor:
        prompts = cast(Sequence[Prompt], conditions)
        embedding = self.time_embedding(self._time_features(timesteps))
        if self.add_embedding:
            embedding = embedding + torch.stack([cast(Tensor, prompt.embedding) for prompt in prompts])
        return torch.cat([self._projections(embedding), torch.stack([prompt.columns for prompt in prompts])], dim=1)

    def layers_of_forward(self) -> list[nn.Module]:
        """The convolutions and linear layers that making a condition does not need. They hold most of the weights."""
        conditioning = nn.ModuleList([self.time_embedding, self.add_embedding or nn.Identity()])
        conditioning.extend(resnet.time_emb_proj for resnet in self._resnets)
        conditioning.extend(layer for attention in self._attentions for layer in (attention.to_k, attention.to_v))
        needed = set(conditioning.modules())
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear) and layer not in needed]

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        if self.text_config.inpaints:
            planes = condition[:, self._planes_from :].unflatten(1, (-1, *x.shape[2:]))
            x = torch.cat([x, planes.to(x.dtype)], dim=1)
        return super().forward(x, condition)

    def _transformer(self, level: int) -> Transformer:
        config = self.text_config
        return Transformer(
            config.block_out_channels[level],
            config.heads(level),
            config.depth(level),
            config.cross_attention_dim,
            config.norm_num_groups,
            config.use_linear_projection,
        )
