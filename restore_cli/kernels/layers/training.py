"""Convolutions for training on a CPU: 3x3 by Winograd's method, forwards and backwards, and
those that do not overlap as one product over the whole batch."""

import copy
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.kernels.layers.convolution import Residual, Winograd, winograd_transform
from restore_cli.kernels.layers.packing import pack_layer
from restore_cli.kernels.layers.regions import checked
from restore_cli.kernels.library import Library
from restore_cli.kernels.swap import is_dense, suits_winograd
from restore_cli.kernels.target import HEADER_BYTES
from restore_cli.models.layers.convolution import ResidualBlock, Upsample
from restore_cli.models.layers.layout import to_bchw, to_bhwc


def _convolve(
    library: Library,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    skip: Tensor | None = None,
) -> Tensor:
    """`taps` is (9, outputs, inputs). They are packed first, being fewer than their transforms."""
    outputs, header = taps.shape[1], HEADER_BYTES // 4
    x, packed = checked(x, taps.shape[2]), pack_layer(taps, None, library.target)
    fields = packed[0, :header].clone()
    packed[:, :header] = 0
    layers = (winograd_transform() @ packed.view(torch.float32)).view(torch.int32)
    layers[:, :header] = fields
    maps, height, columns = x.shape[:3]
    # Not a view, which autograd would not let the next layer change in place.
    out = torch.empty(maps, outputs, height, columns, memory_format=torch.channels_last)
    bias = torch.zeros(outputs) if bias is None else bias
    skip = None if skip is None else checked(skip, outputs)
    settings = layers, layers[0].nbytes, bias, relu, skip
    library.call("winograd", x, maps, height, columns, *settings, out, 0, height, 0, columns)
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        skip: Tensor | None,
        layer: "TrainedWinograd",
    ) -> Tensor:
        taps = weight.flatten(2).permute(2, 0, 1)
        out = _convolve(layer.library, x, taps, bias, layer.relu, skip)
        ctx.library = layer.library
        ctx.save_for_backward(x, weight, out if layer.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, rectified), wanted = ctx.saved_tensors, ctx.needs_input_grad
        outputs, inputs = weight.shape[:2]
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        x, pixels = checked(x, inputs), checked(gradient, outputs)
        sums = x.new_empty(36, inputs * outputs)
        ctx.library.call("winograd_gradient", x, *x.shape, pixels, outputs, sums)
        reversed_taps = weight.flatten(2).permute(2, 1, 0).flip(0)
        return (
            _convolve(ctx.library, to_bchw(pixels), reversed_taps) if wanted[0] else None,
            (winograd_transform().T @ sums).view(3, 3, inputs, outputs).permute(3, 2, 0, 1),
            pixels.flatten(0, 2).sum(0) if wanted[2] else None,
            gradient if wanted[3] else None,
            None,
        )


class TrainedWinograd(nn.Module):
    """Then a ReLU, or else perhaps an addition."""

    def __init__(self, library: Library, layer: nn.Conv2d, *, relu: bool = False) -> None:
        super().__init__()
        self.library, self.layer, self.relu = library, layer, relu

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return _Convolution.apply(x, self.layer.weight, self.layer.bias, skip, self)


class Patchwise(nn.Module):
    """torch takes a product for each map, which is slow on small ones."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        side = self.layer.stride[0]
        patches = rearrange(x, "b c (y i) (x j) -> b y x (i j c)", i=side, j=side)
        return to_bchw(F.linear(patches, to_bhwc(self.layer.weight).flatten(1), self.layer.bias))


class PatchwiseUpsample(nn.Module):
    def __init__(self, layer: Upsample) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        weight = rearrange(self.layer.weight, "(c n) d 1 1 -> (n c) d", n=4)
        quads = F.linear(to_bhwc(x), weight)
        return skip + to_bchw(rearrange(quads, "b y x (i j c) -> b (y i) (x j) c", i=2, j=2))


def for_training(module: Any, library: Library) -> Any:
    """A copy with these layers in place of torch's. It shares the original's parameters."""

    def suits(layer: Any) -> bool:
        return suits_winograd(layer) and layer.out_channels >= Winograd.FEWEST_INPUTS

    if isinstance(module, ResidualBlock) and suits(module.first):
        first = TrainedWinograd(library, module.first, relu=True)
        return Residual(first, TrainedWinograd(library, module.second))
    if isinstance(module, Upsample):
        return PatchwiseUpsample(module)
    if is_dense(module) and suits(module):
        return TrainedWinograd(library, module)
    if is_dense(module) and module.kernel_size == module.stride and module.padding == (0, 0):
        return Patchwise(module)
    module = copy.copy(module)
    module._modules = {key: for_training(part, library) for key, part in module._modules.items()}
    return module
