"""Restormer (Zamir et al., 2022)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from restore_cli.models.layers.convolution import (
    conv,
    named,
)
from restore_cli.models.layers.transformer import (
    ChannelAttention,
    TransformerBlock,
)
from restore_cli.models.layers.unet import LEVELS, UNet
from restore_cli.models.shapes import Shapes, count, expansion_of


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

        self.patch_embed = named(proj=conv(in_channels, width, 3))
        for index, name in enumerate(LEVELS):
            add_stage(name, width << index, heads[index], depths[index])
        for index, level in enumerate((1, 2, 3)):
            here = width << index
            down = nn.Sequential(conv(here, here // 2, 3), nn.PixelUnshuffle(2))
            up = nn.Sequential(conv(2 * here, 4 * here, 3), nn.PixelShuffle(2))
            self.add_module(f"down{level}_{level + 1}", named(body=down))
            self.add_module(f"up{level + 1}_{level}", named(body=up))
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
