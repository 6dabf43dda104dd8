"""The built-in network: a U-Net at half resolution, convolutions above and transformer below."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Network
from restore_cli.models.layers.convolution import ResidualBlock, Upsample, conv
from restore_cli.models.layers.transformer import (
    ChannelAttention,
    NeighbourhoodAttention,
    TransformerBlock,
)

HEAD_WIDTH = 32
EXPANSION = 2


class Lite(Network):
    """`widths` has one entry per level; `encoder` and `decoder` count the residual blocks of each
    level but the last, which holds `attention` transformer blocks. These pool over the whole
    map, or around each `window` of that many of their pixels."""

    bytes_per_pixel = 400
    tile = 768

    def __init__(
        self,
        widths: Sequence[int],
        encoder: Sequence[int],
        decoder: Sequence[int],
        attention: int,
        window: int | None = None,
        inputs: int = 3,
        outputs: int = 12,
    ) -> None:
        super().__init__()
        self.multiple = self.alignment = 2 ** len(widths)
        self.overlap = 4 * self.multiple

        def stages(depths: Sequence[int]) -> list[nn.Sequential]:
            return [
                nn.Sequential(*(ResidualBlock(width) for _ in range(depth)))
                for width, depth in zip(widths[:-1], depths, strict=True)
            ]

        def block(width: int) -> TransformerBlock:
            heads = width // HEAD_WIDTH
            mixing = (
                NeighbourhoodAttention(width, heads, window)
                if window
                else ChannelAttention(width, heads)
            )
            return TransformerBlock(mixing, norm_bias=True, expansion=EXPANSION)

        self.encoder = nn.ModuleList(encoders := stages(encoder))
        self.decoder = nn.ModuleList(decoders := stages(decoder))
        encoders[0].insert(0, conv(4 * inputs, widths[0], 3, bias=True))
        decoders[0].append(tail := conv(widths[0], outputs, 3))
        nn.init.zeros_(tail.weight)  # training starts from the identity
        self.down = nn.ModuleList(nn.Conv2d(a, b, 2, 2, bias=False) for a, b in pairwise(widths))
        self.up = nn.ModuleList(Upsample(b, a) for a, b in pairwise(widths))
        self.bottom = nn.Sequential(*(block(widths[-1]) for _ in range(attention)))

    def features(self, x: Tensor) -> Tensor:
        """(B, inputs, H, W) -> (B, outputs, H / 2, W / 2)"""
        x, skips = F.pixel_unshuffle(x - 0.5, 2), []
        for stage, down in zip(self.encoder, self.down, strict=True):
            skips.append(stage(x))
            x = down(skips[-1])
        x = self.bottom(x)
        for up, stage in zip(reversed(self.up), reversed(self.decoder), strict=True):
            x = stage(up(x, skips.pop()))
        return x

    def residual(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.features(x), 2)
