"""Restormer's block, with channel attention over the map or by neighbourhood."""

from typing import Any

import torch
from torch import Tensor, nn

from restore_cli.kernels.layers import packing
from restore_cli.kernels.layers.packing import after_norm, pad_parts, with_bias
from restore_cli.kernels.layers.regions import Region, checked, each_region, regions
from restore_cli.kernels.library import Library
from restore_cli.models.base import Block
from restore_cli.models.layers.layout import to_bchw
from restore_cli.models.layers.transformer import TransformerBlock
from restore_cli.system import workers

WIDEST = 64


class FeedForward:
    """A norm, a 1x1, a depthwise 3x3 and a closing 1x1, on a residual path."""

    def __init__(
        self, library: Library, norm: nn.LayerNorm, layers: tuple[Any, Any, Any], *, gated: bool
    ) -> None:
        target, self.library = library.target, library
        opening, taps, closing = map(with_bias, layers)

        def interleaved(rows: Tensor) -> Tensor:
            vectors = pad_parts(rows, 1 + gated, target).unflatten(0, (1 + gated, -1, target.lanes))
            return vectors.transpose(0, 1).flatten(0, 2)

        self.settings = (
            norm.bias is not None,
            packing.pack_rows(interleaved(after_norm(norm, opening)), target),
            packing.pack_taps(interleaved(taps), target),
            gated,
            packing.pack_layer(pad_parts(closing[:, :-1], 1, target, 1), closing[:, -1], target),
        )

    def __call__(
        self, x: Tensor, mixed: Tensor | None = None, attention: Tensor | None = None
    ) -> Tensor:
        """First adds `mixed` through each picture's packed `attention` layer to (B, H, W, C) x."""
        out = torch.empty_like(x)

        def run(i: int, region: Region) -> None:
            added = (None, None) if mixed is None or attention is None else (mixed[i], attention[i])
            self.library.call(
                "feed_forward", x[i], *x.shape[1:], *added, *self.settings, out[i], *region
            )

        each_region(run, len(x), regions(*x.shape[1:3], widest=WIDEST))
        return to_bchw(out)


class FusedBlock(Block):
    """What the kinds of attention share. In q, k and v, each head is filled up to whole vectors."""

    def __init__(self, library: Library, block: TransformerBlock) -> None:
        super().__init__()
        target, attention, ffn, norm = library.target, block.attn, block.ffn, block.norm1.body
        self.library, self.width, self.heads = library, attention.qkv.in_channels, attention.heads
        rows = after_norm(norm, with_bias(attention.qkv)), with_bias(attention.qkv_dwconv)
        qkv, taps = (pad_parts(x, 3 * self.heads, target) for x in rows)
        self.head = len(qkv) // 3 // self.heads
        self.projection = (
            norm.bias is not None,
            packing.pack_rows(qkv, target),
            packing.pack_taps(taps, target),
        )
        self.closing = pad_parts(attention.project_out.weight.flatten(1), self.heads, target, 1)
        layers = ffn.project_in, ffn.dwconv, ffn.project_out
        self.feed_forward = FeedForward(library, block.norm2.body, layers, gated=True)

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A map of operands, and the packed layers that turn it into the attention's output."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = checked(x, self.width)
        mixed, layers = self.attend(x)
        return self.feed_forward(x, mixed, layers.expand(len(x), -1))

    def new_operands(self, x: Tensor) -> Tensor:
        dtype = packing.operand_type(self.library.target)
        return torch.empty(*x.shape[:3], self.heads * self.head, dtype=dtype)

    def scan(self, kernel: str, x: Tensor, arguments: list[tuple[Any, ...]]) -> Tensor:
        """(B, heads, head + 2, head) statistics, given each picture's further arguments."""
        parts = regions(*x.shape[1:3], widest=WIDEST)
        sums = torch.zeros(len(x), len(parts), self.heads, self.head + 2, self.head)

        def run(index: int) -> None:
            i, part = divmod(index, len(parts))
            shared = *x.shape[1:], *self.projection, self.heads
            self.library.call(kernel, x[i], *shared, *arguments[i], sums[i, part], *parts[part])

        workers.run(run, range(len(x) * len(parts)))
        return sums.sum(1)


class ChannelBlock(FusedBlock):
    """The softmax folds into the closing 1x1, which leaves one product a pixel."""

    def __init__(self, library: Library, block: TransformerBlock) -> None:
        super().__init__(library, block)
        self.definition: Any = block.attn

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        v, real, target = self.new_operands(x), self.width // self.heads, self.library.target
        sums = self.scan("channel_scan", x, [(picture,) for picture in v])[..., :real]
        weights = self.definition.weights(sums[:, :, :real], sums[:, :, -2], sums[:, :, -1])
        closing = self.closing.unflatten(1, (self.heads, -1)).transpose(0, 1)[..., :real]
        folded = pad_parts((closing @ weights).transpose(1, 2).flatten(2), self.heads, target, 2)
        return v, packing.pack_layer(folded, None, target)


class NeighbourhoodBlock(FusedBlock):
    """The small products within windows are left to the layer's definition."""

    def __init__(self, library: Library, block: TransformerBlock) -> None:
        super().__init__(library, block)
        self.definition = block.attn
        self.layer = packing.pack_layer(self.closing, None, library.target)

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkv = x.new_empty(*x.shape[:3], 3, self.heads, self.head)
        each_region(
            lambda i, region: self.library.call(
                "project", x[i], *x.shape[1:], *self.projection, qkv[i], *region
            ),
            len(x),
            regions(*x.shape[1:3], widest=WIDEST),
        )
        parts = qkv[..., : self.width // self.heads].flatten(4).unbind(3)
        mixed = self.definition.attend(*map(to_bchw, parts))
        mixed = pad_parts(mixed, self.heads, self.library.target, 3)
        return mixed.to(packing.operand_type(self.library.target)).contiguous(), self.layer
