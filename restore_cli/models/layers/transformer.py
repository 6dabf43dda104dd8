"""Restormer's transformer block, which MB-TaylorFormer and `lite` fill with other attention."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block
from restore_cli.models.layers.convolution import conv, depthwise
from restore_cli.models.layers.layout import to_bchw, to_bhwc, to_tokens


class ChannelNorm(nn.Module):
    """LayerNorm over each pixel's channels.

    The bias-free form divides by the deviation about the mean but leaves the mean in, so it is
    neither LayerNorm nor RMSNorm.
    """

    def __init__(self, width: int, *, bias: bool) -> None:
        super().__init__()
        self.body = nn.LayerNorm(width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = to_bhwc(x)
        if self.body.bias is not None:
            return to_bchw(self.body(x))
        wide = x.float()
        variance = (wide - wide.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)
        return to_bchw((wide * (variance + self.body.eps).rsqrt()).to(x.dtype) * self.body.weight)


class GatedFeedForward(nn.Module):
    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.project_in = conv(width, 2 * hidden)
        self.dwconv = depthwise(2 * hidden)
        self.project_out = conv(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.dwconv(self.project_in(x)).chunk(2, 1)
        return self.project_out(F.gelu(gate) * value)


class ConvAttention(nn.Module):
    """Attention whose q, k and v come from a 1x1 and a depthwise 3x3 convolution."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv = conv(width, 3 * width)
        self.qkv_dwconv = depthwise(3 * width)
        self.project_out = conv(width, width)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """(B, C, H, W) each -> (B, H, W, C)"""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.attend(*self.qkv_dwconv(self.qkv(x)).chunk(3, 1))
        return self.project_out(to_bchw(mixed.contiguous()))


class ChannelAttention(ConvAttention):
    """Attention between channels, by the cosine of each pair over the whole map."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        height = q.shape[2]
        q, k, v = (rearrange(to_tokens(x), "b n (h c) -> b h n c", h=self.heads) for x in (q, k, v))
        mixed = v @ self.weights(*self.sums(q, k)).mT.to(v.dtype)
        return rearrange(mixed, "b h (y x) c -> b y x (h c)", y=height)

    def sums(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., pixels, C) each -> their Gram matrix, and each one's squared norms."""
        q, k = q.float(), k.float()  # sums over many pixels overflow fp16
        return q.mT @ k, (q * q).sum(-2), (k * k).sum(-2)

    def weights(self, gram: Tensor, q_squares: Tensor, k_squares: Tensor) -> Tensor:
        """(..., heads, C, C): how much each channel takes from each other one."""
        q_scale, k_scale = (x.clamp_min(1e-24).rsqrt() for x in (q_squares, k_squares))
        cosines = gram * q_scale[..., None] * k_scale[..., None, :]
        return (cosines * self.temperature.float()).softmax(-1)


class NeighbourhoodAttention(ChannelAttention):
    """Pools over each window and the eight around it instead of the whole map, so that a pixel's
    result hardly depends on where its tile ends."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__(width, heads)
        self.window = window

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        side, (height, width) = self.window, q.shape[-2:]
        padding, sizes = (0, 0, 0, -width % side, 0, -height % side), {"i": side, "h": self.heads}
        cut = "b (y i) (x j) (h c) -> b y x h (i j) c"
        q, k, v = (rearrange(F.pad(to_bhwc(x), padding), cut, j=side, **sizes) for x in (q, k, v))
        mixed = v @ self.weights(*map(_with_neighbours, self.sums(q, k))).mT.to(v.dtype)
        mixed = rearrange(mixed, "b y x h (i j) c -> b (y i) (x j) (h c)", **sizes)
        return mixed[:, :height, :width]


def _with_neighbours(sums: Tensor) -> Tensor:
    """Add to each window's sums half of those beside it and a quarter of those at its corners."""
    grid = F.pad(sums.flatten(3), (0, 0, 1, 1, 1, 1))
    grid = grid[:, 1:-1].add(grid[:, 2:] + grid[:, :-2], alpha=0.5)
    return grid[:, :, 1:-1].add(grid[:, :, 2:] + grid[:, :, :-2], alpha=0.5).view_as(sums)


class TransformerBlock(Block):
    def __init__(
        self, attention: ConvAttention, *, norm_bias: bool, expansion: float = 2.66
    ) -> None:
        super().__init__()
        width = attention.qkv.in_channels
        self.norm1 = ChannelNorm(width, bias=norm_bias)
        self.attn = attention
        self.norm2 = ChannelNorm(width, bias=norm_bias)
        self.ffn = GatedFeedForward(width, expansion)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.ffn(self.norm2(x))
