"""Which kernel stands in for which layer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from restore_cli.kernels.layers.convolution import Direct, Residual, Winograd
from restore_cli.kernels.layers.packing import operand_type
from restore_cli.kernels.layers.taylor import Deformable, TaylorBlock
from restore_cli.kernels.layers.transformer import ChannelBlock, NeighbourhoodBlock
from restore_cli.kernels.layers.vit import SharedViTBlock
from restore_cli.kernels.layers.window import FusedWindowBlock
from restore_cli.kernels.library import Library
from restore_cli.models.layers.convolution import ResidualBlock, Upsample
from restore_cli.models.layers.rows import RowByRow
from restore_cli.models.layers.transformer import (
    ChannelAttention,
    NeighbourhoodAttention,
    TransformerBlock,
)
from restore_cli.models.layers.vit import ViTBlock
from restore_cli.models.mb_taylorformer import DeformableEmbedding, TaylorAttention
from restore_cli.models.uformer import WindowBlock
from restore_cli.system import workers

Module = TypeVar("Module", bound=nn.Module)
NARROW = 16  # a convolution with fewer channels than this on a side reads or writes the picture


class SharedRows(nn.Module):
    def forward(self, function: Callable[[int], Tensor], rows: int) -> list[Tensor]:
        return workers.run(function, range(rows))


@dataclass(frozen=True)
class Swap:
    """`exact` is float32. `fast`, which may be the same, serves the wide products."""

    exact: Library
    fast: Library

    def __call__(self, module: Module) -> Module:
        """A copy with kernels in place of its layers. The rest is shared with the original."""
        layers: Any = dict(module._modules)
        names, is_sequence = list(layers), isinstance(module, nn.Sequential)
        for index, name in enumerate(names):
            following = [layers[n] for n in names[index + 1 : index + 3]] if is_sequence else []
            if is_dense(layers[name]):
                layers[name], fused = self._convolution(layers[name], following)
                layers |= {n: nn.Identity() for n in names[index + 1 : index + 1 + fused]}
            else:
                layers[name] = self._stand_in(layers[name])
        module = copy.copy(module)
        module._modules = layers
        return module

    def _stand_in(self, layer: nn.Module) -> nn.Module:
        match layer:
            case TransformerBlock(attn=NeighbourhoodAttention()):
                return NeighbourhoodBlock(self.fast, layer)
            case TransformerBlock(attn=ChannelAttention()):
                return ChannelBlock(self.fast, layer)
            case TransformerBlock(attn=TaylorAttention()):
                return TaylorBlock(self.fast, layer)
            case WindowBlock():
                return FusedWindowBlock(self.fast, layer)
            case DeformableEmbedding():
                return Deformable(self.exact, layer)
            case ViTBlock():
                return SharedViTBlock(layer, operand_type(self.fast.target))
            case ResidualBlock() if suits_winograd(layer.first):
                first, _ = self._convolution(layer.first, [nn.ReLU()])
                return Residual(first, self._convolution(layer.second, [])[0])
            case Upsample():
                return Direct(self.fast, layer.weight, None, shuffle=True)
            case RowByRow():
                return SharedRows()
            case nn.ConvTranspose2d(
                kernel_size=(2, 2), stride=(2, 2), padding=(0, 0), output_padding=(0, 0), groups=1
            ):
                weight = layer.weight.flatten(1).T[..., None, None]
                bias = None if layer.bias is None else layer.bias.repeat_interleave(4)
                return Direct(self.fast, weight, bias, shuffle=True)
        return self(layer) if layer._modules else layer

    def _convolution(self, layer: Any, following: list[nn.Module]) -> tuple[nn.Module, int]:
        """Its stand-in, and how many of the following layers that includes."""
        fused = 0
        if following and isinstance(following[0], nn.BatchNorm2d):
            layer, fused = fuse_conv_bn_eval(layer, following[0]), 1
        after = following[fused] if fused < len(following) else None
        shuffle = isinstance(after, nn.PixelShuffle) and after.upscale_factor == 2
        if suits_winograd(layer) and not shuffle:
            relu = isinstance(after, nn.ReLU)
            return Winograd(self.exact, layer.weight, layer.bias, relu=relu), fused + relu
        library = self.exact if min(layer.weight.shape[:2]) < NARROW else self.fast
        geometry = {"stride": layer.stride[0], "padding": layer.padding[0], "shuffle": shuffle}
        return Direct(library, layer.weight, layer.bias, **geometry), fused + shuffle


def is_dense(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.groups > 1 or layer.padding_mode != "zeros":
        return False
    sides = layer.kernel_size, layer.stride, layer.padding
    return layer.dilation == (1, 1) and all(len(set(pair)) == 1 for pair in sides)


def suits_winograd(layer: nn.Conv2d) -> bool:
    return (
        (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
        and layer.in_channels >= Winograd.FEWEST_INPUTS
        and layer.weight.numel() <= Winograd.MOST_WEIGHTS
    )
