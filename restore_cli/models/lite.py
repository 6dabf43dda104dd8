"""The built-in network: a U-Net at half resolution, convolutions above and transformer below."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Network
from restore_cli.models.blocks import ChannelAttention, TransformerBlock, conv
from restore_cli.models.cells import map_cells

HEAD_WIDTH = 32


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv(width, width, 3, bias=True)
        self.second = conv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


class Stage(nn.Sequential):
    """3x3 convolutions in a row, cut into cells only to occupy idle workers."""

    def forward(self, x: Tensor) -> Tensor:
        halo = sum(isinstance(layer, nn.Conv2d) for layer in self.modules())
        return map_cells(super().forward, x, halo=halo, side=Lite.tile) if halo else x


class Lite(Network):
    """`widths` has one entry per level; `encoder` and `decoder` count the residual blocks of each
    level but the last, which holds `attention` transformer blocks."""

    bytes_per_pixel = 400
    tile = 768

    def __init__(
        self,
        widths: Sequence[int],
        encoder: Sequence[int],
        decoder: Sequence[int],
        attention: int,
        outputs: int = 12,
    ) -> None:
        super().__init__()
        self.multiple = self.alignment = 2 ** len(widths)
        steps = list(zip(widths, widths[1:], strict=False))

        def stages(depths: Sequence[int]) -> list[Stage]:
            return [
                Stage(*(ResidualBlock(width) for _ in range(depth)))
                for width, depth in zip(widths[:-1], depths, strict=True)
            ]

        self.encoder = nn.ModuleList(encoders := stages(encoder))
        self.decoder = nn.ModuleList(decoders := stages(decoder))
        encoders[0].insert(0, conv(12, widths[0], 3, bias=True))
        decoders[0].append(tail := conv(widths[0], outputs, 3))
        nn.init.zeros_(tail.weight)  # training starts from the identity
        self.down = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2, bias=False) for a, b in steps)
        self.up = nn.ModuleList(conv(b, 4 * a) for a, b in steps)
        self.bottom = nn.Sequential(
            *(
                TransformerBlock(
                    ChannelAttention(widths[-1], widths[-1] // HEAD_WIDTH),
                    norm_bias=True,
                    expansion=2,
                )
                for _ in range(attention)
            )
        )

    def features(self, x: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, outputs, H / 2, W / 2)"""
        x = F.pixel_unshuffle(x - 0.5, 2)
        skips = []
        for stage, down in zip(self.encoder, self.down, strict=True):
            skips.append(stage(x))
            x = down(skips[-1])
        x = self.bottom(x)
        for stage, up in zip(reversed(self.decoder), reversed(self.up), strict=True):
            x = stage(F.pixel_shuffle(up(x), 2).add_(skips.pop()))
        return x

    def residual(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.features(x), 2)


build = Lite
