"""Convolutions, and the units that fuse one with what follows it."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.kernels.layers.packing import pack_layer, pad_parts
from restore_cli.kernels.layers.regions import checked, each_region, regions
from restore_cli.kernels.library import Library
from restore_cli.kernels.target import WINOGRAD_POINT
from restore_cli.models.layers.layout import to_bchw

WIDEST = 96


class Direct(nn.Module):
    """Any square convolution. With `shuffle` a pixel shuffle follows, then perhaps an addition."""

    def __init__(
        self,
        library: Library,
        weight: Tensor,
        bias: Tensor | None,
        *,
        stride: int = 1,
        padding: int = 0,
        shuffle: bool = False,
    ) -> None:
        super().__init__()
        target, outputs = library.target, len(weight)
        self.library, self.stride, self.padding, self.upscale = (
            library,
            stride,
            padding,
            1 + shuffle,
        )
        self.inputs, self.size = weight.shape[1:3]
        self.outputs = outputs // self.upscale**2
        weight = F.pad(weight.permute(0, 3, 2, 1), (0, -self.inputs % target.step)).flatten(1)
        bias = torch.zeros(outputs) if bias is None else bias
        if shuffle:  # the upper two pixels' channels, then the lower two's
            order = torch.arange(outputs).view(-1, 4).T.flatten()
            weight, bias = (pad_parts(x[order], 2, target) for x in (weight, bias))
        self.layer = pack_layer(weight, bias, target, outputs=outputs // self.upscale)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x = checked(x, self.inputs)
        height, columns = (
            (n + 2 * self.padding - self.size) // self.stride + 1 for n in x.shape[1:3]
        )
        out = x.new_empty(len(x), height * self.upscale, columns * self.upscale, self.outputs)
        skips = _skips(skip, out)
        settings = self.layer, self.size, self.stride, self.padding, self.upscale
        each_region(
            lambda i, region: self.library.call(
                "convolve", x[i], *x.shape[1:], *settings, skips[i], out[i], columns, *region
            ),
            len(x),
            regions(height, columns, widest=WIDEST),
        )
        return to_bchw(out)


@cache
def winograd_transform() -> Tensor:
    """(36, 9): from a kernel's taps to its weights at the 6x6 points."""
    a, b = 1 / WINOGRAD_POINT, WINOGRAD_POINT
    points = torch.tensor([0, a, -a, b, -b], dtype=torch.float64)[:, None]
    distances = (points - points.T).fill_diagonal_(1).prod(1, keepdim=True)
    values = torch.cat([points ** torch.arange(3) / distances, torch.eye(3)[2:]])
    return torch.kron(values, values).float()


class Winograd(nn.Module):
    """A 3x3 convolution that keeps the size, then perhaps a ReLU, then perhaps an addition."""

    FEWEST_INPUTS = 8
    MOST_WEIGHTS = 256 * 256 * 9  # they take four times the memory here

    def __init__(
        self, library: Library, weight: Tensor, bias: Tensor | None, *, relu: bool = False
    ) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape[:2]
        if library.target.bf16 or self.inputs < self.FEWEST_INPUTS:
            raise ValueError(f"Winograd needs float32 and {self.FEWEST_INPUTS} inputs or more.")
        self.library, self.relu = library, relu
        self.bias = torch.zeros(self.outputs) if bias is None else bias.contiguous()
        transformed = winograd_transform() @ weight.reshape(-1, 9).T
        self.layers = pack_layer(transformed.view(36, *weight.shape[:2]), None, library.target)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x = checked(x, self.inputs)
        out = x.new_empty(*x.shape[:3], self.outputs)
        skips, (height, columns) = _skips(skip, out), x.shape[1:3]
        settings = self.layers, self.layers[0].nbytes, self.bias, self.relu
        each_region(
            lambda i, region: self.library.call(
                "winograd", x[i], 1, height, columns, *settings, skips[i], out[i], *region
            ),
            len(x),
            regions(height, columns, widest=columns + 3, step=4),
        )
        return to_bchw(out)


class Residual(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


def _skips(skip: Tensor | None, out: Tensor) -> list[Tensor | None]:
    if skip is None:
        return [None] * len(out)
    skip = checked(skip, out.shape[3])
    if skip.shape != out.shape:
        raise ValueError(f"Cannot add {tuple(skip.shape)} to {tuple(out.shape)}.")
    return list(skip)
