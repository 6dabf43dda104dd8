"""The built-in dehazer: `lite` reads a thumbnail, and the scattering model does the rest."""

from typing import Any

import torch
from torch import Tensor

from restore_cli.models.base import SceneNetwork
from restore_cli.models.lite import Lite

TYPICAL_AIRLIGHT = 0.85
DENSEST = 2.6  # the optical depth beyond which stretching the contrast would show only noise


class LiteHaze(SceneNetwork):
    """Optical depth is a local linear function of the pixel's colour, so it follows the edges
    of the full-size picture although its coefficients come from the thumbnail."""

    multiple = alignment = 1
    overlap = 0
    tile = 512
    bytes_per_pixel = 120

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.body = Lite(**config, outputs=7)

    def survey(self, thumbnail: Tensor) -> Tensor:
        maps = self.body.features(self.prepare(thumbnail)).float()
        airlight = TYPICAL_AIRLIGHT + maps[:, 4:].mean((2, 3), keepdim=True) / 4
        return torch.cat([maps[:, :4], airlight.expand_as(maps[:, 4:])], 1)

    def develop(self, image: Tensor, maps: Tensor) -> Tensor:
        offset, slopes, airlight = maps.split([1, 3, 3], 1)
        depth = offset + (slopes * (image - 0.5)).sum(1, keepdim=True)
        return image + (image - airlight) * ((depth / DENSEST).tanh() * DENSEST).expm1()


build = LiteHaze
