"""Coarse maps of the whole picture, enlarged one part at a time: a scene's haze, or logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.inference.tiling import Box

OVERVIEW_PIXELS = 512 * 512
BLOCKS_ACROSS = 24


def reduced_shape(height: int, width: int, *, affordable: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(min(OVERVIEW_PIXELS, affordable) / (height * width)))
    return max(1, round(height * scale)), max(1, round(width * scale))


class Overview:
    """Coarse (1, C, h, w) maps that cover a picture of `shape`."""

    def __init__(self, maps: Tensor, shape: tuple[int, int]) -> None:
        self.maps, self.shape = maps, shape

    def enlarged(self, box: Box) -> Tensor:
        """The part under `box` of the maps enlarged bilinearly to the picture's size."""
        down, near, across = self.factors(box)
        return down @ near @ across

    def factors(self, box: Box) -> tuple[Tensor, Tensor, Tensor]:
        """The part of the maps that `enlarged` needs, between the matrices that enlarge it."""
        (down, rows), (across, columns) = map(_interpolation, box, self.shape, self.maps.shape[-2:])
        return down, self.maps[..., rows, columns].float(), across.T

    def correct(self, change: Tensor, box: Box) -> Tensor:
        """Give a tile's `change` the low frequencies of the maps, which hold the change that the
        model makes to the reduced picture. The tile keeps its own detail."""
        shape = change.shape[-2:]
        blocks = [max(1, round(side * BLOCKS_ACROSS / max(self.shape))) for side in shape]
        drift = F.adaptive_avg_pool2d(self.enlarged(box) - change, (blocks[0], blocks[1]))
        return change + F.interpolate(drift, shape, mode="bilinear")


def _interpolation(part: slice, length: int, coarse: int) -> tuple[Tensor, slice]:
    centres = torch.arange(part.start, part.stop) + 0.5
    position = (centres * (coarse / length) - 0.5).clamp(0, coarse - 1)
    near = slice(math.floor(position[0]), math.ceil(position[-1]) + 1)
    return (1 - (position[:, None] - torch.arange(near.start, near.stop)).abs()).clamp_min(0), near
