"""Convolutions, and small units made of them."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional as F


def conv(inputs: int, outputs: int, size: int = 1, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def depthwise(width: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, padding=1, groups=width, bias=bias)


def named(**layers: nn.Module) -> nn.Sequential:
    """Layers in sequence, under the names that they have in the published keys."""
    return nn.Sequential(OrderedDict(layers))


def enlarged(x: Tensor, factor: int, *, corners: bool = False) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=corners)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv(width, width, 3, bias=True)
        self.second = conv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


class Upsample(nn.Module):
    """A 1x1 convolution and a pixel shuffle, added to the skip connection."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = conv(inputs, 4 * outputs).weight

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return skip + F.pixel_shuffle(F.conv2d(x, self.weight), 2)
