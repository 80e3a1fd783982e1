"""The shape of an autoencoder, under the names and defaults of diffusers' `AutoencoderKL` and `VQModel` configs."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator


class AutoencoderArchitecture(BaseModel):
    """Every setting that is implemented. Any other name or value is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    in_channels: Literal[1, 3, 4] = 3
    out_channels: int = 3
    latent_channels: PositiveInt
    scaling_factor: PositiveFloat

    block_out_channels: tuple[PositiveInt, ...] = (64,)
    down_block_types: tuple[Literal["DownEncoderBlock2D", "AttnDownEncoderBlock2D"], ...] = ("DownEncoderBlock2D",)
    up_block_types: tuple[Literal["UpDecoderBlock2D", "AttnUpDecoderBlock2D"], ...] = ("UpDecoderBlock2D",)
    layers_per_block: PositiveInt = 1
    act_fn: Literal["silu", "swish"] = "silu"
    norm_num_groups: PositiveInt = 32
    mid_block_add_attention: bool = True

    # These change no picture: the U-Net has the size, and no autoencoder runs in fp16.
    sample_size: Any = Field(None, exclude=True)
    force_upcast: bool = Field(True, exclude=True)

    @property
    def stride(self) -> int:
        """Pixels along each side of a latent cell."""
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def state_channels(self) -> int:
        return self.latent_channels

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not len(self.block_out_channels) == len(self.down_block_types) == len(self.up_block_types) > 0:
            raise ValueError("block_out_channels, down_block_types and up_block_types differ in length")
        if self.out_channels != self.in_channels:
            raise ValueError(f"out_channels={self.out_channels} must be in_channels")
        if any(width % self.norm_num_groups for width in self.block_out_channels):
            raise ValueError(f"norm_num_groups={self.norm_num_groups} must divide block_out_channels")
        return self


class KLArchitecture(AutoencoderArchitecture):
    latent_channels: PositiveInt = 4
    scaling_factor: PositiveFloat = 0.18215
    shift_factor: None = None
    latents_mean: None = None
    latents_std: None = None
    use_quant_conv: Literal[True] = True
    use_post_quant_conv: Literal[True] = True


class VQArchitecture(AutoencoderArchitecture):
    latent_channels: PositiveInt = 3
    # A config without it is older than the setting, and its latents are unscaled. diffusers assumes 0.18215.
    scaling_factor: PositiveFloat = 1.0
    num_vq_embeddings: PositiveInt = 256
    vq_embed_dim: PositiveInt | None = None
    norm_type: Literal["group"] = "group"
    lookup_from_codebook: bool = Field(False, exclude=True)

    @property
    def state_channels(self) -> int:
        return self.vq_embed_dim or self.latent_channels
