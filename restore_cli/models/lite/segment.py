"""The built-in segmenter. Like SETR's MLA it reads four layers of a vision transformer, and like
PUP it doubles its way up; a thin branch on the picture itself shows it where the edges are.

Its file holds the decoder alone. The encoder is a download, attached after loading.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.masks.classes import Class
from restore_cli.models.base import Framing, Network, SegmentationNetwork
from restore_cli.models.layers.convolution import (
    ResidualBlock,
    conv,
    enlarged,
)
from restore_cli.models.layers.vit import STRIDE

WIDTHS = (128, 64, 32, 16)  # at 1/16, 1/8, 1/4 and 1/2 of the picture's size
EDGE_WIDTHS = (16, 32, 48)


def fitted(image: Tensor) -> Tensor:
    """Stretched to the next whole number of tokens."""
    size = [math.ceil(side / STRIDE) * STRIDE for side in image.shape[-2:]]
    return F.interpolate(image, size, mode="bilinear")


class Doubling(nn.Module):
    def __init__(self, inputs: int, edges: int, outputs: int) -> None:
        super().__init__()
        self.narrow = conv(inputs, outputs)
        self.mix = conv(outputs + edges, outputs, 3, bias=True)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        x = enlarged(self.narrow(x), 2)
        return x + self.mix(torch.cat([x, edges], 1)).relu()


class LiteSegmenter(SegmentationNetwork):
    """It sees a picture with its shorter side at `side` pixels."""

    multiple = STRIDE
    bytes_per_pixel = 1000

    def __init__(
        self,
        classes: Sequence[Mapping[str, Any]],
        encoder: str,
        features: int = 1536,
        side: int = 384,
        numbering: str | None = None,
        refined: bool = False,
    ) -> None:
        super().__init__()
        self.numbering, self.refined = numbering, refined
        self.framing = Framing(side, 8 * side, 2 * side, 4 * side // 3, smooth=True)
        self.classes, self.encoder_name = tuple(Class(**fields) for fields in classes), encoder
        self.gather = conv(features, WIDTHS[0], bias=True)
        self.context = nn.Sequential(ResidualBlock(WIDTHS[0]))
        self.edges = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), nn.ReLU(inplace=True))
            for inputs, outputs in zip((3, *EDGE_WIDTHS), EDGE_WIDTHS, strict=False)
        )
        self.up = nn.ModuleList(map(Doubling, WIDTHS, EDGE_WIDTHS[::-1], WIDTHS[1:]))
        self.coarse = conv(WIDTHS[1], len(classes), bias=True)
        self.fine = conv(WIDTHS[-1], len(classes), 3)

    def attach_encoder(self, encoder: Network) -> None:
        self.encoder = encoder

    def decode(self, image: Tensor, features: Tensor) -> Tensor:
        """Logits at half the size of `image`, given the encoder's view of it."""
        edges = [self.prepare(4 * image - 2)]
        for stage in self.edges:
            edges.append(stage(edges[-1]))
        maps = [self.context(self.gather(features))]
        for stage in self.up:
            maps.append(stage(maps[-1], edges.pop()))
        return (enlarged(self.coarse(maps[1]), 4) + self.fine(maps[-1])).float()

    def forward(self, image: Tensor) -> Tensor:
        whole = fitted(image)
        logits = self.decode(whole, self.encoder(whole))
        return F.interpolate(logits, image.shape[-2:], mode="bilinear")


build = LiteSegmenter
