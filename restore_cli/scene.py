"""Gives tiles a view of the whole picture, for damage that is judged from the whole scene."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.tiling import Box

OVERVIEW_PIXELS = 512 * 512
BLOCKS_ACROSS = 24


def overview_shape(height: int, width: int, affordable: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(min(OVERVIEW_PIXELS, affordable) / (height * width)))
    return max(1, round(height * scale)), max(1, round(width * scale))


class Overview:
    """Coarse (1, C, h, w) maps that cover a picture of `shape`."""

    def __init__(self, maps: Tensor, shape: tuple[int, int]) -> None:
        self.maps, self.shape = maps, shape

    def enlarged(self, box: Box) -> Tensor:
        """The part under `box` of the maps enlarged bilinearly to the picture's size."""
        down, across = map(_interpolation, box, self.shape, self.maps.shape[-2:])
        return down @ self.maps @ across.T

    def correct(self, change: Tensor, box: Box) -> Tensor:
        """Give a tile's `change` the low frequencies of the maps, which hold the change that the
        model makes to the reduced picture. The tile keeps its own detail."""
        shape = change.shape[-2:]
        blocks = [max(1, round(side * BLOCKS_ACROSS / max(self.shape))) for side in shape]
        drift = F.adaptive_avg_pool2d(self.enlarged(box) - change, (blocks[0], blocks[1]))
        return change + F.interpolate(drift, shape, mode="bilinear")


def _interpolation(part: slice, length: int, coarse: int) -> Tensor:
    position = (torch.arange(part.start, part.stop) + 0.5) * (coarse / length) - 0.5
    return (1 - (position.clamp(0, coarse - 1)[:, None] - torch.arange(coarse)).abs()).clamp_min(0)
