"""The built-in dehazer: `lite` reads a thumbnail, and the scattering model does the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.models.base import Network
from restore_cli.models.lite.unet import Lite

TYPICAL_AIRLIGHT = 0.85
DENSEST = 2.6  # the optical depth beyond which stretching the contrast would show only noise
CUE_SIDE, CUE_POOLING = 64, 3
CUE_CHANNELS = 20


def haze_cues(thumbnail: Tensor) -> Tensor:
    """Haze lifts the darkest colours and caps the brightest. Averaging would lose both, so they
    are pooled by minimum and maximum: nearby, over a region, and over the whole picture."""
    mean = F.avg_pool2d(thumbnail, CUE_POOLING)
    darkest, brightest = (
        -F.max_pool2d(-thumbnail, CUE_POOLING),
        F.max_pool2d(thumbnail, CUE_POOLING),
    )
    dark = darkest.amin(1, keepdim=True)
    around = [-F.max_pool2d(-dark, (n, 1), 1, (n // 2, 0)) for n in (5, 17)]
    around = [
        -F.max_pool2d(-x, (1, n), 1, (0, n // 2)) for x, n in zip(around, (5, 17), strict=True)
    ]
    haziest = (40 * around[0]).flatten(2).softmax(2).view_as(dark)
    overall = [
        darkest.amin((2, 3), keepdim=True),
        dark.flatten(2).quantile(0.05, dim=2)[..., None, None],
        (mean * haziest).sum((2, 3), keepdim=True),
    ]
    height = torch.linspace(1, 0, dark.shape[2], device=dark.device)[:, None].expand_as(dark)
    contrast = 3 * (brightest - darkest).mean(1, keepdim=True)
    overall = [x.expand(-1, -1, *dark.shape[2:]) for x in overall]
    return torch.cat([mean, darkest, brightest, *around, *overall, height, contrast], 1)


class LiteHaze(Network):
    """Optical depth is a local linear function of the pixel's colour, so it follows the edges
    of the full-size picture although its coefficients come from the thumbnail.

    With `cues` the network reads `haze_cues` in place of the thumbnail itself.
    """

    multiple = alignment = 1
    overlap = 0
    tile = 512
    precisions = ()  # its network sees only a thumbnail, so there is nothing to gain
    thumbnail_side: int = 128
    bytes_per_pixel = 120

    def __init__(self, cues: bool = False, **config: Any) -> None:
        super().__init__()
        self.cues = cues
        self.body = Lite(**config, inputs=CUE_CHANNELS if cues else 3, outputs=7)
        if cues:
            self.thumbnail_side = CUE_SIDE * CUE_POOLING

    def estimate_scene(self, thumbnail: Tensor) -> Tensor:
        if not self.cues:
            return self._maps(thumbnail)
        cues = haze_cues(thumbnail)
        if torch.is_grad_enabled():
            return self._maps(cues)
        return (self._maps(cues) + self._maps(cues.flip(3)).flip(3)) / 2  # a second opinion

    def forward(self, image: Tensor) -> Tensor:
        poolable = image.cpu() if image.is_mps else image  # MPS pools only by whole factors
        thumbnail = F.adaptive_avg_pool2d(poolable, self.thumbnail_side)
        maps = self.estimate_scene(thumbnail.to(image.device))
        return self.restore_pixels(image, F.interpolate(maps, image.shape[-2:], mode="bilinear"))

    def _maps(self, given: Tensor) -> Tensor:
        maps = self.body.features(self.prepare(given)).float()
        airlight = TYPICAL_AIRLIGHT + maps[:, 4:].mean((2, 3), keepdim=True) / 4
        return torch.cat([maps[:, :4], airlight.expand_as(maps[:, 4:])], 1)

    def restore_pixels(self, image: Tensor, maps: Tensor) -> Tensor:
        offset, slopes, airlight = maps.split([1, 3, 3], 1)
        depth = offset + (slopes * (image - 0.5)).sum(1, keepdim=True)
        return image + (image - airlight) * ((depth / DENSEST).tanh() * DENSEST).expm1()


build = LiteHaze
