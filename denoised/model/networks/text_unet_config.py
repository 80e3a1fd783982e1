"""The shape of a text-conditioned U-Net, under the names and defaults of diffusers' `UNet2DConditionModel` config."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from denoised.model.networks.unet_config import Architecture

DownBlock = Literal["CrossAttnDownBlock2D", "DownBlock2D"]
UpBlock = Literal["CrossAttnUpBlock2D", "UpBlock2D"]
_DOWN: DownBlock = "CrossAttnDownBlock2D"
_UP: UpBlock = "CrossAttnUpBlock2D"
ForEachLevel = PositiveInt | tuple[PositiveInt, ...]
SIZE_NUMBERS = 6  # SDXL is told the original size, the crop's corner and the target size.


class TextArchitecture(BaseModel):
    """Every setting that is implemented. Any other name or value is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    sample_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    in_channels: int = 4
    out_channels: Literal[3, 4] = 4
    center_input_sample: Literal[False] = False

    block_out_channels: tuple[PositiveInt, ...] = (320, 640, 1280, 1280)
    down_block_types: tuple[DownBlock, ...] = (_DOWN, _DOWN, _DOWN, "DownBlock2D")
    up_block_types: tuple[UpBlock, ...] = ("UpBlock2D", _UP, _UP, _UP)
    mid_block_type: Literal["UNetMidBlock2DCrossAttn"] | None = "UNetMidBlock2DCrossAttn"
    layers_per_block: PositiveInt = 2
    mid_block_scale_factor: float = 1
    downsample_padding: Literal[0, 1] = 1
    act_fn: Literal["silu", "swish"] = "silu"
    dropout: float = 0.0
    norm_num_groups: PositiveInt = 32
    norm_eps: float = 1e-5

    cross_attention_dim: PositiveInt = 1280
    attention_head_dim: ForEachLevel = 8  # Despite its name, the number of heads.
    transformer_layers_per_block: ForEachLevel = 1
    use_linear_projection: bool = False

    time_embedding_dim: PositiveInt | None = None
    freq_shift: float = 0
    flip_sin_to_cos: bool = True
    addition_embed_type: Literal["text_time"] | None = None
    addition_time_embed_dim: PositiveInt | None = None
    projection_class_embeddings_input_dim: PositiveInt | None = None

    # These change no picture in fp32.
    upcast_attention: bool | None = Field(None, exclude=True)
    addition_embed_type_num_heads: int = Field(64, exclude=True)

    # Implemented only as their defaults.
    attention_type: Literal["default"] = "default"
    class_embed_type: None = None
    class_embeddings_concat: Literal[False] = False
    conv_in_kernel: Literal[3] = 3
    conv_out_kernel: Literal[3] = 3
    cross_attention_norm: None = None
    dual_cross_attention: Literal[False] = False
    encoder_hid_dim: None = None
    encoder_hid_dim_type: None = None
    mid_block_only_cross_attention: Literal[False] | None = None
    num_attention_heads: None = None
    num_class_embeds: None = None
    only_cross_attention: Literal[False] = False
    resnet_out_scale_factor: float = Field(1, ge=1, le=1)
    resnet_skip_time_act: Literal[False] = False
    resnet_time_scale_shift: Literal["default"] = "default"
    reverse_transformer_layers_per_block: None = None
    time_cond_proj_dim: None = None
    time_embedding_act_fn: None = None
    time_embedding_type: Literal["positional"] = "positional"
    timestep_post_act: None = None

    @property
    def inpaints(self) -> bool:
        """Whether it is also shown a mask, and the latents of what the mask leaves."""
        return self.in_channels != self.out_channels

    def trunk(self) -> Architecture:
        """The same U-Net with no attention."""
        shared = self.model_dump(include=Architecture.model_fields.keys() - {"attention_head_dim"})
        return Architecture.model_validate(
            shared
            | {
                "in_channels": self.out_channels,
                "down_block_types": ["DownBlock2D" for _ in self.down_block_types],
                "up_block_types": ["UpBlock2D" for _ in self.up_block_types],
                "mid_block_type": self.mid_block_type and "UNetMidBlock2D",
                "add_attention": False,
            }
        )

    def heads(self, level: int) -> int:
        return _at(self.attention_head_dim, level)

    def depth(self, level: int) -> int:
        return _at(self.transformer_layers_per_block, level)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self.trunk()
        if self.in_channels not in (self.out_channels, 2 * self.out_channels + 1):
            raise ValueError(f"in_channels={self.in_channels} is neither that of plain latents nor that of inpainting")
        for numbers in (self.attention_head_dim, self.transformer_layers_per_block):
            if isinstance(numbers, tuple) and len(numbers) != len(self.block_out_channels):
                raise ValueError("attention_head_dim and transformer_layers_per_block need one number for each level")
        if self.addition_embed_type and not (
            self.addition_time_embed_dim and self.projection_class_embeddings_input_dim
        ):
            raise ValueError("text_time needs addition_time_embed_dim and projection_class_embeddings_input_dim")
        return self


def _at(numbers: ForEachLevel, level: int) -> int:
    return numbers if isinstance(numbers, int) else numbers[level]
