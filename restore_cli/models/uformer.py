"""Uformer (Wang et al., 2022), for rectangles as well as squares."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block, Folding, Network
from restore_cli.models.blocks import conv, depthwise
from restore_cli.models.cells import is_split, map_cells
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.models.products import Linear, linear, short_attention
from restore_cli.models.restormer import holding
from restore_cli.models.shapes import Shapes, count
from restore_cli.system import workers

WINDOW = 8
TOKENS = WINDOW * WINDOW
MASKED = -100.0
VALUES_AT_ONCE = 1 << 18  # of a group of windows, so that its q, k, v and logits stay in cache
STAGES = (
    *(f"encoderlayer_{i}" for i in range(4)),
    "conv",
    *(f"decoderlayer_{i}" for i in range(4)),
)


@lru_cache(32)
def window_groups(
    height: int, width: int, shift: int, device: torch.device
) -> list[tuple[Tensor, Tensor | None]]:
    """The windows as (windows, 64) pixel numbers, grouped by the (64, 64) mask that they need.

    Gathering by these numbers does the roll and the cutting into windows in one copy. Only the
    last row and column of shifted windows wrap around the picture, so only they are masked.
    """
    with torch.inference_mode(False):
        pixels = torch.arange(height * width, device=device).view(height, width)
        rolled = pixels.roll((-shift, -shift), (0, 1))
        windows = rearrange(rolled, "(h y) (w x) -> h w (y x)", y=WINDOW, x=WINDOW)
        if not shift:
            return [(windows.flatten(0, 1), None)]
        wraps = torch.arange(WINDOW, device=device) >= WINDOW - shift
        rows, columns = (
            (side[:, None] != side) * MASKED
            for side in (wraps.repeat_interleave(WINDOW), wraps.repeat(WINDOW))
        )
        groups = [
            (windows[:-1, :-1], None),
            (windows[-1:, :-1], rows),
            (windows[:-1, -1:], columns),
            (windows[-1:, -1:], torch.minimum(rows, columns)),
        ]
        return [(group.reshape(-1, TOKENS), mask) for group, mask in groups if group.numel()]


class AttentionWeights(NamedTuple):
    qkv: Tensor
    qkv_bias: Tensor
    position_bias: Tensor


class WindowAttention(Folding[AttentionWeights]):
    relative_position_index: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * WINDOW - 1) ** 2, heads))
        line = torch.arange(WINDOW, device="cpu")
        place = (line[:, None] * (2 * WINDOW - 1) + line).flatten()
        self.register_buffer("relative_position_index", place[:, None] - place + place[-1])
        self.qkv = holding(to_q=Linear(width, width), to_kv=Linear(width, 2 * width))
        self.proj = Linear(width, width)

    def fold(self) -> AttentionWeights:
        layers: list[Any] = list(self.qkv.values())
        bias = self.relative_position_bias_table[self.relative_position_index]
        return AttentionWeights(
            torch.cat([layer.weight for layer in layers]),
            torch.cat([layer.bias for layer in layers]),
            bias.permute(2, 0, 1)[None].contiguous(),
        )

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """(B, windows, 64, C) -> the same"""
        weight, bias, position_bias = self.folded()
        qkv = linear(windows, weight, bias)
        qkv = qkv.flatten(0, 1).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if mask is not None:
            position_bias = position_bias + mask.to(qkv.dtype)
        mixed = short_attention(qkv, position_bias)
        return self.proj(mixed.transpose(1, 2).reshape(windows.shape))


class LeFF(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linear1 = nn.Sequential(Linear(width, hidden))
        self.dwconv = nn.Sequential(depthwise(hidden, bias=True))
        self.linear2 = nn.Sequential(Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> the same"""
        hidden = self.dwconv(to_bchw(self.linear1[0](x, gelu=True)))
        return self.linear2(F.gelu(to_bhwc(hidden)))


class WindowBlock(Block):
    def __init__(self, width: int, heads: int, hidden: int, *, shift: int, modulated: bool) -> None:
        super().__init__()
        self.shift = shift
        self.modulator = (
            nn.ParameterDict({"weight": torch.zeros(TOKENS, width)}) if modulated else None
        )
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = LeFF(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return map_cells(self.feed_forward, self.attend(x), halo=1)

    def feed_forward(self, x: Tensor) -> Tensor:
        return to_bchw(self.mlp(self.norm2(to_bhwc(x)))).add_(x)

    def attend(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        table = to_bhwc(x).reshape(-1, channels)
        result = torch.empty_like(table)
        images = torch.arange(batch, device=x.device)[:, None, None] * (height * width)

        def one(group: tuple[Tensor, Tensor | None]) -> None:
            rows = (images + group[0]).flatten()
            windows = table.index_select(0, rows).view(batch, -1, TOKENS, channels)
            normed = self.norm1(windows)
            if self.modulator is not None:
                normed += self.modulator["weight"]
            result.index_put_((rows,), self.attn(normed, group[1]).add_(windows).view(-1, channels))

        groups = window_groups(height, width, self.shift, x.device)
        if is_split(x):
            size = max(1, VALUES_AT_ONCE // (batch * TOKENS * channels))
            workers.run(one, [(part, mask) for group, mask in groups for part in group.split(size)])
        else:
            for group in groups:
                one(group)
        return to_bchw(result.view(batch, height, width, channels))


class Uformer(Network):
    """`build_size` is the authors' `img_size`: stages that it makes 8 or smaller never shift."""

    multiple = 16 * WINDOW
    alignment = 16
    bytes_per_pixel = 1600
    tile = 1536

    def __init__(
        self,
        channels: int = 3,
        width: int = 32,
        depths: Sequence[int] = (1, 2, 8, 8, 2, 8, 8, 2, 1),
        heads: Sequence[int] = (1, 2, 4, 8, 16, 16, 8, 4, 2),
        expansion: float = 4.0,
        modulator: bool = True,
        build_size: int = 128,
    ) -> None:
        super().__init__()
        self.in_channels = self.out_channels = channels
        local = partial(conv, size=3, bias=True)
        self.input_proj = holding(
            proj=nn.Sequential(local(channels, width), nn.LeakyReLU(0.01, True))
        )
        self.output_proj = holding(proj=nn.Sequential(local(2 * width, channels)))
        for index, name in enumerate(STAGES):
            level, decodes = min(index, 8 - index), index > 4
            here = width << (level + decodes)
            shift = WINDOW // 2 if build_size >> level > WINDOW else 0
            blocks = (
                WindowBlock(
                    here,
                    heads[index],
                    int(here * expansion),
                    shift=shift * (block % 2),
                    modulated=modulator and decodes,
                )
                for block in range(depths[index])
            )
            self.add_module(name, holding(blocks=nn.Sequential(*blocks)))
        for step in range(4):
            down = nn.Conv2d(width << step, 2 * width << step, 4, stride=2, padding=1)
            up = nn.ConvTranspose2d(width << min(4, 5 - step), width << 3 - step, 2, stride=2)
            self.add_module(f"dowsample_{step}", holding(conv=nn.Sequential(down)))
            self.add_module(f"upsample_{step}", holding(deconv=nn.Sequential(up)))

    def residual(self, x: Tensor) -> Tensor:
        layer = self.get_submodule
        x, skips = map_cells(layer("input_proj.proj"), x, halo=1), []
        for step in range(4):
            skips.append(layer(f"encoderlayer_{step}.blocks")(x))
            x = map_cells(layer(f"dowsample_{step}.conv"), skips[-1], halo=2, scale=0.5)
        x = layer("conv.blocks")(x)
        for step in range(4):
            x = map_cells(layer(f"upsample_{step}.deconv"), x, scale=2)
            x = layer(f"decoderlayer_{step}.blocks")(torch.cat([x, skips.pop()], 1))
        return map_cells(layer("output_proj.proj"), x, halo=1)


build = Uformer


def recognise(shapes: Shapes) -> dict[str, Any] | None:
    if "dowsample_0.conv.0.weight" not in shapes:
        return None
    width, channels = shapes["input_proj.proj.0.weight"][:2]
    return {
        "channels": channels,
        "width": width,
        "depths": [count(shapes, f"{stage}.blocks") for stage in STAGES],
        "heads": [shapes[f"{s}.blocks.0.attn.relative_position_bias_table"][1] for s in STAGES],
        "expansion": shapes["encoderlayer_0.blocks.0.mlp.linear1.0.weight"][0] / width,
        "modulator": "decoderlayer_0.blocks.0.modulator.weight" in shapes,
    }
