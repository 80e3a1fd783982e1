"""The transformer inside a text-conditioned U-Net (Rombach et al. 2022). Attribute names are those of diffusers."""

import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.networks.layers import Attend, Norm


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend: Attend = F.scaled_dot_product_attention
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, pixels: Tensor) -> Tensor:
        q, k, v = self.to_qkv(pixels).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.to_out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    """Its keys and values depend on the prompt alone, so they come ready made, in its own slice of the condition."""

    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.attend: Attend = F.scaled_dot_product_attention
        self.columns = slice(0)  # Set by the U-Net.
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k, self.to_v = (nn.Linear(text_width, width, bias=False) for _ in range(2))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def keys_and_values(self, text: Tensor) -> list[Tensor]:
        """(tokens, text width) -> what belongs in its columns."""
        return [self.to_k(text).flatten(), self.to_v(text).flatten()]

    def forward(self, pixels: Tensor, condition: Tensor) -> Tensor:
        q = self.to_q(pixels).unflatten(2, (self.heads, -1)).transpose(1, 2)
        stored = condition[:, self.columns].to(pixels.dtype)
        k, v = stored.unflatten(1, (2, -1, self.heads, self.width // self.heads)).permute(1, 0, 3, 2, 4)
        return self.to_out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class GatedGelu(nn.Module):
    """Shazeer 2020."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 2 * outputs)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1, self.attn2 = SelfAttention(width, heads), CrossAttention(width, heads, text_width)
        # diffusers has a dropout in the middle, which decides the last layer's name.
        net = nn.Sequential(GatedGelu(width, 4 * width), nn.Identity(), nn.Linear(4 * width, width))
        self.ff = nn.ModuleDict({"net": net})

    def forward(self, pixels: Tensor, condition: Tensor) -> Tensor:
        pixels = pixels + self.attn1(self.norm1(pixels))
        pixels = pixels + self.attn2(self.norm2(pixels), condition)
        return pixels + self.ff["net"](self.norm3(pixels))


class PixelConv(nn.Conv2d):
    """A linear layer, in a checkpoint that stores it as a 1×1 convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        return F.linear(pixels, self.weight.flatten(1), self.bias)


class Transformer(nn.Module):
    """Over the pixels of one level."""

    def __init__(self, width: int, heads: int, depth: int, text_width: int, groups: int, is_linear: bool) -> None:
        super().__init__()
        self.norm = Norm(groups, width, 1e-6)
        projection = nn.Linear if is_linear else PixelConv
        self.proj_in, self.proj_out = projection(width, width), projection(width, width)
        self.transformer_blocks = nn.ModuleList(TransformerBlock(width, heads, text_width) for _ in range(depth))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        pixels = self.proj_in(self.norm(x, silu=False).permute(0, 2, 3, 1).flatten(1, 2))
        for block in self.transformer_blocks:
            pixels = block(pixels, condition)
        return x + self.proj_out(pixels).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
