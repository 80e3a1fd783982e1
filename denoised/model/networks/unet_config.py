"""The shape of a U-Net, under the names and defaults of diffusers' `UNet2DModel` config."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

DownBlock = Literal["DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"]
UpBlock = Literal["UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"]
Resampling = Literal["conv", "resnet"]


class Architecture(BaseModel):
    """Every setting that is implemented. Any other name or value is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    sample_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    in_channels: Literal[1, 3, 4] = 3
    out_channels: int = 3
    center_input_sample: bool = False

    block_out_channels: tuple[PositiveInt, ...] = (224, 448, 672, 896)
    down_block_types: tuple[DownBlock, ...] = ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D")
    up_block_types: tuple[UpBlock, ...] = ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    mid_block_type: Literal["UNetMidBlock2D"] | None = "UNetMidBlock2D"
    layers_per_block: PositiveInt = 2
    mid_block_scale_factor: float = 1
    downsample_padding: Literal[0, 1] = 1
    downsample_type: Resampling = "conv"
    upsample_type: Resampling = "conv"
    act_fn: Literal["silu", "swish"] = "silu"
    dropout: float = 0.0

    add_attention: bool = True
    attention_head_dim: PositiveInt | None = 8
    norm_num_groups: PositiveInt = 32
    attn_norm_num_groups: PositiveInt | None = None
    norm_eps: float = 1e-5

    time_embedding_type: Literal["positional"] = "positional"
    time_embedding_dim: PositiveInt | None = None
    freq_shift: float = 0
    flip_sin_to_cos: bool = True
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    num_train_timesteps: int | None = None
    class_embed_type: None = None
    num_class_embeds: PositiveInt | None = None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(channels, height, width)."""
        size = self.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return self.in_channels, height, width

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        levels = len(self.block_out_channels)
        if not levels == len(self.down_block_types) == len(self.up_block_types) > 0:
            raise ValueError("block_out_channels, down_block_types and up_block_types differ in length")
        if self.out_channels not in (self.in_channels, 2 * self.in_channels):
            raise ValueError(f"out_channels={self.out_channels} must be in_channels, or twice that")
        if any(side % 2 ** (levels - 1) for side in self.image_shape[1:]):
            raise ValueError(f"sample_size={self.sample_size} must be a multiple of {2 ** (levels - 1)}")
        if any(width % self.norm_num_groups for width in self.block_out_channels):
            raise ValueError(f"norm_num_groups={self.norm_num_groups} must divide block_out_channels")
        return self
