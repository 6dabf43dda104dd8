"""Restormer (Zamir et al., 2022), and the U-Net that MB-TaylorFormer takes from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Network
from restore_cli.models.blocks import ChannelAttention, TransformerBlock, conv
from restore_cli.models.cells import map_cells
from restore_cli.models.shapes import Shapes, count, expansion_of

LEVELS = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")


class Local(nn.Sequential):
    """Layers that together see one pixel far, run cell by cell."""

    def forward(self, x: Tensor) -> Tensor:
        return map_cells(super().forward, x, halo=1)


def holding(**layers: nn.Module) -> nn.ModuleDict:
    """Gives a layer the extra level that it has in the published keys."""
    return nn.ModuleDict(layers)


class UNet(Network):
    """Four levels joined by pixel shuffles. A subclass supplies the layers under these names."""

    def layer(self, name: str, x: Tensor) -> Tensor:
        return self.get_submodule(name)(x)

    def stage(self, name: str, x: Tensor) -> Tensor:
        return self.layer(name, x)

    def features(self, x: Tensor) -> Tensor:
        skips = []
        for level in (1, 2, 3):
            skips.append(self.stage(f"encoder_level{level}", x))
            x = F.pixel_unshuffle(self.layer(f"down{level}_{level + 1}.body", skips[-1]), 2)
        x = self.stage("latent", x)
        for level in (3, 2, 1):
            x = F.pixel_shuffle(self.layer(f"up{level + 1}_{level}.body", x), 2)
            x = torch.cat([x, skips.pop()], 1).contiguous(memory_format=torch.channels_last)
            if level > 1:
                x = map_cells(self.get_submodule(f"reduce_chan_level{level}"), x)
            x = self.stage(f"decoder_level{level}", x)
        return self.stage("refinement", x)

    def residual(self, x: Tensor) -> Tensor:
        x = self.features(self.layer("patch_embed.proj", x))
        return map_cells(self.get_submodule("output"), x, halo=1)


class Restormer(UNet):
    bytes_per_pixel = 2400

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        width: int = 48,
        depths: Sequence[int] = (4, 6, 6, 8),
        refinement: int = 4,
        heads: Sequence[int] = (1, 2, 4, 8),
        expansion: float = 2.66,
        norm_bias: bool = True,
        dual_pixel: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels

        def add_stage(name: str, width: int, heads: int, depth: int) -> None:
            blocks = (
                TransformerBlock(
                    ChannelAttention(width, heads), norm_bias=norm_bias, expansion=expansion
                )
                for _ in range(depth)
            )
            self.add_module(name, nn.Sequential(*blocks))

        self.patch_embed = holding(proj=conv(in_channels, width, 3))
        for index, name in enumerate(LEVELS):
            add_stage(name, width << index, heads[index], depths[index])
        for index, level in enumerate((1, 2, 3)):
            here = width << index
            self.add_module(
                f"down{level}_{level + 1}", holding(body=Local(conv(here, here // 2, 3)))
            )
            self.add_module(
                f"up{level + 1}_{level}", holding(body=Local(conv(2 * here, 4 * here, 3)))
            )
            if level > 1:
                self.add_module(f"reduce_chan_level{level}", conv(2 * here, here))
            add_stage(f"decoder_level{level}", max(here, 2 * width), heads[index], depths[index])
        add_stage("refinement", 2 * width, heads[0], refinement)
        self.skip_conv = conv(width, 2 * width) if dual_pixel else None
        self.output = conv(2 * width, out_channels, 3)

    def features(self, x: Tensor) -> Tensor:
        features = super().features(x)
        return features if self.skip_conv is None else features + self.skip_conv(x)

    def start(self, image: Tensor) -> Tensor:
        return image if self.skip_conv is None else image.new_zeros(())


build = Restormer


def recognise(shapes: Shapes) -> dict[str, Any] | None:
    if "encoder_level1.0.attn.qkv_dwconv.weight" not in shapes:
        return None
    width, in_channels = shapes["patch_embed.proj.weight"][:2]
    return {
        "in_channels": in_channels,
        "out_channels": shapes["output.weight"][0],
        "width": width,
        "depths": [count(shapes, level) for level in LEVELS],
        "refinement": count(shapes, "refinement"),
        "heads": [shapes[f"{level}.0.attn.temperature"][0] for level in LEVELS],
        "expansion": expansion_of(shapes),
        "norm_bias": "latent.0.norm1.body.bias" in shapes,
        "dual_pixel": "skip_conv.weight" in shapes,
    }
