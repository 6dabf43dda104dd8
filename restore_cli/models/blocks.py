"""The transformer block of Restormer, which MB-TaylorFormer and `lite` build on.

Maps are (B, C, H, W) in channels-last memory throughout, so nothing is ever transposed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block, Folding
from restore_cli.models.cells import CELL_SIDE, Cell, map_cells, scan_cells
from restore_cli.models.layers.layout import to_bchw, to_bhwc, to_tokens
from restore_cli.models.products import gram, pointwise

EPSILON = 1e-5
NARROW = 48  # maps this narrow get larger cells, or Python would take longer than the arithmetic
LANES = 16  # widths that are a multiple of this fill whole vector registers


def gelu(x: Tensor) -> Tensor:
    """GELU on a view that torch sees as contiguous, the only kind it hands to oneDNN."""
    return to_bchw(F.gelu(to_bhwc(x)))


def summable(x: Tensor) -> Tensor:
    """A form of `x` whose sums over many pixels cannot overflow."""
    return x.float() if x.dtype == torch.float16 else x


class Pointwise(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return pointwise(x, self.weight, self.bias)


def conv(inputs: int, outputs: int, size: int = 1, *, bias: bool = False) -> nn.Conv2d:
    kind = Pointwise if size == 1 else nn.Conv2d
    return kind(inputs, outputs, size, padding=size // 2, bias=bias)


def depthwise(width: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, padding=1, groups=width, bias=bias)


class Separable(NamedTuple):
    """A 1x1 convolution followed by a depthwise 3x3."""

    mixing: Tensor
    kernels: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        x = pointwise(x, self.mixing)
        return F.conv2d(x, self.kernels, padding=1, groups=len(self.kernels))


def split_separable(
    first: nn.Conv2d, second: nn.Conv2d, parts: int, pad: int = 0
) -> list[Separable]:
    """One layer per chunk of the output, so that no strided chunk has to be copied later."""
    padding = (0, 0, 0, 0, 0, 0, 0, pad)
    return [
        Separable(F.pad(a, padding), F.pad(b, padding))
        for a, b in zip(first.weight.chunk(parts), second.weight.chunk(parts), strict=True)
    ]


class ChannelNorm(nn.Module):
    """LayerNorm over each pixel's channels.

    The bias-free form divides by the deviation about the mean but leaves the mean in, so it is
    neither LayerNorm nor RMSNorm.
    """

    def __init__(self, width: int, *, bias: bool) -> None:
        super().__init__()
        self.body = nn.LayerNorm(width, eps=EPSILON, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = to_bhwc(x)
        if self.body.bias is not None:
            return to_bchw(self.body(x))
        wide = x.float()
        power = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
        variance = (power - wide.mean(-1, keepdim=True).square()).clamp_min(0)
        return to_bchw((wide * (variance + EPSILON).rsqrt()).to(x.dtype) * self.body.weight)


class GatedFeedForward(Folding[tuple[Separable, Separable, Tensor]]):
    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.project_in = conv(width, 2 * hidden)
        self.dwconv = depthwise(2 * hidden)
        self.project_out = conv(hidden, width)

    def fold(self) -> tuple[Separable, Separable, Tensor]:
        pad = -self.project_out.in_channels % LANES
        gate, value = split_separable(self.project_in, self.dwconv, 2, pad)
        return gate, value, F.pad(self.project_out.weight, (0, 0, 0, 0, 0, pad))

    def forward(self, x: Tensor) -> Tensor:
        gate, value, project_out = self.folded()
        return pointwise(gelu(gate(x)).mul_(value(x)), project_out)


class GlobalAttention(Folding[list[Separable]]):
    """Attention in two passes: `scan` sums statistics over the pixels, `mixer` applies them."""

    halo = 1

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv = conv(width, 3 * width)
        self.qkv_dwconv = depthwise(3 * width)
        self.project_out = conv(width, width)

    def fold(self) -> list[Separable]:
        return split_separable(self.qkv, self.qkv_dwconv, 3)

    def by_head(self, x: Tensor) -> Tensor:
        """(B, N, C) -> (B, heads, N, C / heads), without a copy."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def scan(self, cell: Cell, x: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The maps that the second pass needs, and this cell's share of each sum."""
        raise NotImplementedError

    def mixer(self, *sums: Tensor) -> Callable[..., Tensor]:
        """From the whole map's sums, the per-pixel function that gives the attention's output."""
        raise NotImplementedError


class ChannelAttention(GlobalAttention):
    """Attention between channels. It needs only q's and k's Gram matrix and norms, and its
    softmax folds into `project_out`, which leaves one C x C product per pixel."""

    def scan(self, cell: Cell, x: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        to_q, to_k, to_v = self.folded()
        return (to_v(x),), self.sums(*(to_tokens(cell.trim(layer(x))) for layer in (to_q, to_k)))

    def sums(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k = summable(q), summable(k)
        return gram(self.by_head(q), self.by_head(k)), (q * q).sum(1), (k * k).sum(1)

    def weights(self, products: Tensor, *powers: Tensor) -> Tensor:
        """(B, heads, C / heads, C / heads): how much each channel takes from each other one."""
        q_norm, k_norm = (self.by_head(p.clamp_min(1e-24).sqrt()[:, None]) for p in powers)
        return (products / q_norm.mT / k_norm * self.temperature.float()).softmax(-1)

    def mixer(self, *sums: Tensor) -> Callable[..., Tensor]:
        project = self.by_head(self.project_out.weight.float().flatten(1)[None])
        matrix = (project @ self.weights(*sums)).transpose(1, 2).flatten(2)
        matrix = matrix.to(self.temperature.dtype)
        return lambda v: mix_channels(v, matrix)


def mix_channels(x: Tensor, matrices: Tensor, biases: Tensor | None = None) -> Tensor:
    """A 1x1 convolution with its own (outputs, inputs) matrix for each image of the batch."""
    if len(x) == 1:
        return pointwise(x, matrices[0, :, :, None, None], None if biases is None else biases[0])
    mixed = to_tokens(x) @ matrices.mT
    mixed = mixed if biases is None else mixed + biases[:, None]
    return to_bchw(mixed.unflatten(1, x.shape[-2:]))


class TransformerBlock(Block):
    def __init__(
        self, attention: GlobalAttention, *, norm_bias: bool, expansion: float = 2.66
    ) -> None:
        super().__init__()
        width = attention.qkv.in_channels
        self.norm1 = ChannelNorm(width, bias=norm_bias)
        self.attn = attention
        self.norm2 = ChannelNorm(width, bias=norm_bias)
        self.ffn = GatedFeedForward(width, expansion)
        self.side = CELL_SIDE * (2 if width <= NARROW else 1)

    def forward(self, x: Tensor) -> Tensor:
        kept, shares = scan_cells(
            lambda cell, piece: self.attn.scan(cell, self.norm1(piece)),
            x,
            halo=self.attn.halo,
            side=self.side,
        )
        sums = (torch.stack(parts).float().sum(0) for parts in zip(*shares, strict=True))
        return self.finish(self.attn.mixer(*sums), x, *kept)

    def finish(self, attend: Callable[..., Tensor], x: Tensor, *kept: Tensor) -> Tensor:
        """Add `attend(*kept)`, then the feed-forward network."""

        def local(piece: Tensor, *kept: Tensor) -> Tensor:
            piece = attend(*kept).add_(piece)
            return self.ffn(self.norm2(piece)).add_(piece)

        return map_cells(local, x, *kept, halo=1, side=self.side)
