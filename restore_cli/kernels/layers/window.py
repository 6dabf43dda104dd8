"""Uformer's block."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from restore_cli.kernels.layers import packing
from restore_cli.kernels.layers.packing import pad_parts, with_bias
from restore_cli.kernels.layers.regions import checked, each_region, regions
from restore_cli.kernels.layers.transformer import FeedForward
from restore_cli.kernels.library import Library
from restore_cli.models.base import Block
from restore_cli.models.uformer import WINDOW, WindowBlock, shift_masks

_masks = cache(shift_masks)


class FusedWindowBlock(Block):
    def __init__(self, library: Library, block: WindowBlock) -> None:
        super().__init__()
        target, attention, heads = library.target, block.attn, block.attn.heads
        self.library, self.width = library, attention.proj.in_features
        projections: Any = attention.qkv.values()
        qkv = torch.cat([with_bias(layer) for layer in projections])
        qkv[: self.width] *= (self.width // heads) ** -0.5
        qkv = pad_parts(qkv, 3 * heads, target)
        closing = pad_parts(attention.proj.weight, heads, target, 1)
        self.settings = (
            block.shift,
            heads,
            packing.pack_rows(packing.after_norm(block.norm1, qkv), target),
            None if block.modulator is None else block.modulator["weight"] @ qkv[:, :-1].T,
            attention.position_bias(),
            _masks(block.shift, torch.device("cpu")),
            packing.pack_layer(closing, attention.proj.bias, target),
        )
        layers = block.mlp.linear1[0], block.mlp.dwconv[0], block.mlp.linear2[0]
        self.feed_forward = FeedForward(library, block.norm2, layers, gated=False)

    def forward(self, x: Tensor) -> Tensor:
        x = checked(x, self.width)
        height, columns = x.shape[1:3]
        if height % WINDOW or columns % WINDOW:
            raise ValueError(f"{columns}x{height} is no whole number of windows.")
        out = torch.empty_like(x)
        each_region(
            lambda i, region: self.library.call(
                "window_attention", x[i], *x.shape[1:], *self.settings, out[i], *region
            ),
            len(x),
            regions(height // WINDOW, columns // WINDOW, widest=min(8, max(1, columns // 16))),
        )
        return self.feed_forward(out)
