"""The built-in network: a U-Net at half resolution, convolutions above and transformer below."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Folding, Network
from restore_cli.models.blocks import ChannelAttention, TransformerBlock, conv
from restore_cli.models.cells import map_cells, scan_cells
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.models.products import pointwise

HEAD_WIDTH = 32
EXPANSION = 2
CELL_SIDE = 1024  # 3x3 convolutions gain nothing from the cache: cells only occupy idle workers


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv(width, width, 3, bias=True)
        self.second = conv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


class Upsample(Folding[Tensor]):
    """A 1x1 convolution, a pixel shuffle and the addition of the skip connection.

    With the outputs reordered so that each new pixel's channels lie together, the addition does
    the shuffle on its way.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = conv(inputs, 4 * outputs).weight

    def fold(self) -> Tensor:
        return self.weight.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        """`skip` is (B, 2, 2 * outputs, H, W): the upper and lower pair of each new quad."""
        quads = to_bhwc(pointwise(x, self.folded())).unflatten(-1, (2, -1)).transpose(2, 3)
        summed = skip.permute(0, 3, 1, 4, 2) + quads
        return to_bchw(summed.reshape(len(x), 2 * x.shape[2], 2 * x.shape[3], -1))


class NeighbourhoodBlock(TransformerBlock):
    """Pools its attention over each window and the eight around it instead of the whole map, so
    that a pixel's result does not depend on where its tile ends."""

    attn: ChannelAttention

    def __init__(self, attention: ChannelAttention, window: int) -> None:
        super().__init__(attention, norm_bias=True, expansion=EXPANSION)
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        def project(_: object, piece: Tensor) -> tuple[list[Tensor], None]:
            piece = self.norm1(piece)
            return [layer(piece) for layer in self.attn.folded()], None

        side, (height, width) = self.window, x.shape[-2:]
        padding = (0, -width % side, 0, -height % side)
        grid = {"y": -(-height // side), "x": -(-width // side), "i": side}
        q, k, v = (
            rearrange(F.pad(part, padding), "b c (y i) (x j) -> (b y x) (i j) c", **grid)
            for part in scan_cells(project, x, halo=1)[0]
        )
        sums = (_spread(s.float(), grid["y"], grid["x"]) for s in self.attn.sums(q, k))
        mixed = self.attn.by_head(v) @ self.attn.weights(*sums).mT.to(v.dtype)
        mixed = rearrange(mixed, "(b y x) h (i j) c -> b (y i) (x j) (h c)", **grid)
        return self.finish(self.attn.project_out, x, to_bchw(mixed[:, :height, :width]))


def _spread(sums: Tensor, rows: int, columns: int) -> Tensor:
    """Add to each window's sums half of those beside it and a quarter of those at its corners."""
    grid = F.pad(sums.reshape(-1, rows, columns, sums[0].numel()), (0, 0, 1, 1, 1, 1))
    grid = grid[:, 1:-1].add(grid[:, 2:] + grid[:, :-2], alpha=0.5)
    return grid[:, :, 1:-1].add(grid[:, :, 2:] + grid[:, :, :-2], alpha=0.5).reshape(sums.shape)


def _reach(stage: nn.Module) -> int:
    return sum(isinstance(layer, nn.Conv2d) for layer in stage.modules())


def _halving(x: Tensor, down: Callable[[Tensor], Tensor], stage: nn.Module) -> Tensor:
    return map_cells(lambda x: stage(down(x)), x, halo=2 * _reach(stage), side=CELL_SIDE, scale=0.5)


def _doubling(x: Tensor, skip: Tensor, up: nn.Module, stage: nn.Module) -> Tensor:
    quads = to_bhwc(skip).reshape(len(x), x.shape[2], 2, x.shape[3], -1).permute(0, 2, 4, 1, 3)
    halo = (_reach(stage) + 1) // 2
    return map_cells(lambda *both: stage(up(*both)), x, quads, halo=halo, side=CELL_SIDE, scale=2)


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
            mixing = ChannelAttention(width, width // HEAD_WIDTH)
            if window:
                return NeighbourhoodBlock(mixing, window)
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
        downs: list[Any] = [lambda x: F.pixel_unshuffle(x - 0.5, 2), *self.down]
        maps = [x]
        for down, stage in zip(downs, [*self.encoder, nn.Identity()], strict=True):
            maps.append(_halving(maps[-1], down, stage))
        x = self.bottom(maps.pop())
        for up, stage in zip(reversed(self.up), reversed(self.decoder), strict=True):
            x = _doubling(x, maps.pop(), up, stage)
        return x

    def residual(self, x: Tensor) -> Tensor:
        return map_cells(
            partial(F.pixel_shuffle, upscale_factor=2), self.features(x), side=CELL_SIDE, scale=2
        )
