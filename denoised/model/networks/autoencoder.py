"""The autoencoders of latent diffusion (Rombach et al. 2022), from the U-Net's layers with no conditioning."""

import torch
from torch import Tensor, nn

from denoised.model.networks.autoencoder_config import AutoencoderArchitecture, VQArchitecture
from denoised.model.networks.layers import BlockSettings, Downsample, Middle, ResolutionBlock, Upsample


class EncoderBlock(ResolutionBlock):
    def __init__(self, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool) -> None:
        super().__init__(settings, kind, inputs, width)
        self.downsamplers = nn.Sequential() if last else nn.Sequential(Downsample(width, padding=0))

    def forward(self, x: Tensor) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = attention(resnet(x))
        return self.downsamplers(x)


class DecoderBlock(ResolutionBlock):
    def __init__(self, settings: BlockSettings, kind: str, inputs: list[int], width: int, last: bool) -> None:
        super().__init__(settings, kind, inputs, width)
        self.upsamplers = nn.Sequential() if last else nn.Sequential(Upsample(width))

    def forward(self, x: Tensor) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = attention(resnet(x))
        return self.upsamplers(x)


class Encoder(nn.Module):
    def __init__(self, config: AutoencoderArchitecture, outputs: int) -> None:
        super().__init__()
        settings, widths = _settings(config), config.block_out_channels
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)
        self.down_blocks = _blocks(EncoderBlock, settings, config.down_block_types, widths, config.layers_per_block)
        self.mid_block = Middle(settings, widths[-1], config.mid_block_add_attention)
        self.conv_norm_out = settings.norm(widths[-1])
        self.conv_out = nn.Conv2d(widths[-1], outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(self.conv_norm_out(self.mid_block(self.down_blocks(self.conv_in(x)))))


class Decoder(nn.Module):
    def __init__(self, config: AutoencoderArchitecture) -> None:
        super().__init__()
        settings, widths = _settings(config), config.block_out_channels[::-1]
        self.conv_in = nn.Conv2d(config.latent_channels, widths[0], 3, padding=1)
        self.mid_block = Middle(settings, widths[0], config.mid_block_add_attention)
        self.up_blocks = _blocks(DecoderBlock, settings, config.up_block_types, widths, config.layers_per_block + 1)
        self.conv_norm_out = settings.norm(widths[-1])
        self.conv_out = nn.Conv2d(widths[-1], config.out_channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x).contiguous(memory_format=torch.channels_last)
        return self.conv_out(self.conv_norm_out(self.up_blocks(self.mid_block(x))))


class Codebook(nn.Module):
    """Replaces each cell by the nearest of its vectors (van den Oord et al. 2017)."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size, channels)

    def forward(self, z: Tensor) -> Tensor:
        cells = z.permute(0, 2, 3, 1)
        nearest = torch.cdist(cells.flatten(0, 2), self.embedding.weight).argmin(dim=1)
        vectors = self.embedding(nearest).view(cells.shape).permute(0, 3, 1, 2)
        return vectors + 0 * z  # So that NaN or infinity is not turned into a picture.


class Autoencoder(nn.Module):
    """Pictures are from −1 to 1. States are latents scaled to about unit variance."""

    def __init__(self, config: AutoencoderArchitecture) -> None:
        super().__init__()
        self.config, latents, states = config, config.latent_channels, config.state_channels
        moments = 1 if isinstance(config, VQArchitecture) else 2  # A KL encoder gives a mean and a variance.
        self.encoder = Encoder(config, moments * latents)
        self.quant_conv = nn.Conv2d(moments * latents, moments * states, 1)
        self.quantize = Codebook(config.num_vq_embeddings, states) if isinstance(config, VQArchitecture) else None
        self.post_quant_conv = nn.Conv2d(states, latents, 1)
        self.decoder = Decoder(config)

    def states_of(self, encoded: Tensor) -> Tensor:
        """From the encoder's output: the mean, so that an edit's only noise is its seed's."""
        return self.quant_conv(encoded)[:, : self.config.state_channels] * self.config.scaling_factor

    def decoder_input(self, states: Tensor) -> Tensor:
        """Apart from the decoder, since choosing the nearest vector needs fp32."""
        latents = states / self.config.scaling_factor
        return self.post_quant_conv(self.quantize(latents) if self.quantize else latents)


def _settings(config: AutoencoderArchitecture) -> BlockSettings:
    return BlockSettings(groups=config.norm_num_groups, eps=1e-6)


def _blocks(
    block: type[EncoderBlock | DecoderBlock],
    settings: BlockSettings,
    kinds: tuple[str, ...],
    widths: tuple[int, ...],
    layers: int,
) -> nn.Sequential:
    blocks = nn.Sequential()
    for level, (kind, width) in enumerate(zip(kinds, widths, strict=True)):
        inputs = [widths[max(level - 1, 0)]] + [width] * (layers - 1)
        blocks.append(block(settings, kind, inputs, width, level == len(widths) - 1))
    return blocks
