"""The shape of a U-Net, under the names and defaults of diffusers' `UNet2DModel` config."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

DownBlock = Literal[
    "DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D", "SkipDownBlock2D", "AttnSkipDownBlock2D"
]
UpBlock = Literal["UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D", "SkipUpBlock2D", "AttnSkipUpBlock2D"]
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
    norm_num_groups: PositiveInt | None = 32
    attn_norm_num_groups: PositiveInt | None = None
    norm_eps: float = 1e-5

    time_embedding_type: Literal["positional", "fourier"] = "positional"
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

    @property
    def embedding_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]

    @property
    def is_score_network(self) -> bool:
        """Whether it is NCSN++."""
        return self.time_embedding_type == "fourier"

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        levels = len(self.block_out_channels)
        if not levels == len(self.down_block_types) == len(self.up_block_types) > 0:
            raise ValueError("block_out_channels, down_block_types and up_block_types differ in length")
        if self.out_channels not in (self.in_channels, 2 * self.in_channels):
            raise ValueError(f"out_channels={self.out_channels} must be in_channels, or twice that")
        if any(side % 2 ** (levels - 1) for side in self.image_shape[1:]):
            raise ValueError(f"sample_size={self.sample_size} must be a multiple of {2 ** (levels - 1)}")
        if any(("Skip" in kind) != self.is_score_network for kind in (*self.down_block_types, *self.up_block_types)):
            raise ValueError("skip blocks and the Fourier time embedding are implemented only all together, as NCSN++")
        if self.is_score_network and not self.in_channels == self.out_channels == 3:
            raise ValueError("NCSN++ has three channels")
        if not (self.norm_num_groups or self.is_score_network):
            raise ValueError("norm_num_groups must be a number")
        if self.norm_num_groups and any(width % self.norm_num_groups for width in self.block_out_channels):
            raise ValueError(f"norm_num_groups={self.norm_num_groups} must divide block_out_channels")
        return self
