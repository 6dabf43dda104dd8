"""Uformer (Wang et al., 2022), for rectangles as well as squares."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block, Network
from restore_cli.models.layers.convolution import (
    conv,
    depthwise,
    named,
)
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.models.shapes import Shapes, count

WINDOW = 8
TOKENS = WINDOW * WINDOW
MASKED = -100.0
STAGES = (
    *(f"encoderlayer_{i}" for i in range(4)),
    "conv",
    *(f"decoderlayer_{i}" for i in range(4)),
)


def shift_masks(shift: int, device: torch.device) -> Tensor:
    """(2, 2, 64, 64): what is added to a window's logits, by whether it is in the last row and
    in the last column. Only there do shifted windows wrap around the picture."""
    wraps = torch.arange(WINDOW, device=device) >= WINDOW - shift
    rows, columns = (
        side[:, None] != side for side in (wraps.repeat_interleave(WINDOW), wraps.repeat(WINDOW))
    )
    apart = torch.stack([torch.zeros_like(rows), columns, rows, rows | columns])
    return apart.unflatten(0, (2, 2)) * MASKED


class WindowAttention(nn.Module):
    relative_position_index: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * WINDOW - 1) ** 2, heads))
        line = torch.arange(WINDOW, device="cpu")
        place = (line[:, None] * (2 * WINDOW - 1) + line).flatten()
        self.register_buffer("relative_position_index", place[:, None] - place + place[-1])
        self.qkv = nn.ModuleDict(
            {"to_q": nn.Linear(width, width), "to_kv": nn.Linear(width, 2 * width)}
        )
        self.proj = nn.Linear(width, width)

    def position_bias(self) -> Tensor:
        """(heads, 64, 64)"""
        table = self.relative_position_bias_table
        return table[self.relative_position_index].permute(2, 0, 1).contiguous()

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """(windows, 64, C) -> the same, with a (windows, 1, 64, 64) mask."""
        parts = self.qkv["to_q"](windows), *self.qkv["to_kv"](windows).chunk(2, -1)
        q, k, v = (rearrange(x, "w n (h c) -> w h n c", h=self.heads) for x in parts)
        bias = self.position_bias()[None] if mask is None else self.position_bias() + mask
        mixed = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        return self.proj(rearrange(mixed, "w h n c -> w n (h c)"))


class LeFF(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linear1 = nn.Sequential(nn.Linear(width, hidden), nn.GELU())
        self.dwconv = nn.Sequential(depthwise(hidden, bias=True))
        self.linear2 = nn.Sequential(nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> the same"""
        return self.linear2(F.gelu(to_bhwc(self.dwconv(to_bchw(self.linear1(x))))))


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
        x = to_bhwc(x)
        x = x + self.attend(self.norm1(x))
        return to_bchw(x + self.mlp(self.norm2(x)))

    def attend(self, x: Tensor) -> Tensor:
        grid, mask = {"y": x.shape[1] // WINDOW, "x": x.shape[2] // WINDOW, "i": WINDOW}, None
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
            rows, columns = (torch.arange(1, grid[n] + 1, device=x.device) // grid[n] for n in "yx")
            mask = shift_masks(self.shift, x.device)[rows[:, None], columns].to(x.dtype)
            mask = mask.view(-1, 1, TOKENS, TOKENS).repeat(len(x), 1, 1, 1)
        windows = rearrange(x, "b (y i) (x j) c -> (b y x) (i j) c", **grid)
        if self.modulator is not None:
            windows = windows + self.modulator["weight"]
        x = rearrange(self.attn(windows, mask), "(b y x) (i j) c -> b (y i) (x j) c", **grid)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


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
        self.input_proj = named(
            proj=nn.Sequential(local(channels, width), nn.LeakyReLU(0.01, True))
        )
        self.output_proj = named(proj=nn.Sequential(local(2 * width, channels)))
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
            self.add_module(name, named(blocks=nn.Sequential(*blocks)))
        for step in range(4):
            down = nn.Conv2d(width << step, 2 * width << step, 4, stride=2, padding=1)
            up = nn.ConvTranspose2d(width << min(4, 5 - step), width << 3 - step, 2, stride=2)
            self.add_module(f"dowsample_{step}", named(conv=nn.Sequential(down)))
            self.add_module(f"upsample_{step}", named(deconv=nn.Sequential(up)))

    def residual(self, x: Tensor) -> Tensor:
        layer = self.get_submodule
        x, skips = layer("input_proj")(x), []
        for step in range(4):
            skips.append(layer(f"encoderlayer_{step}")(x))
            x = layer(f"dowsample_{step}")(skips[-1])
        x = layer("conv")(x)
        for step in range(4):
            x = torch.cat([layer(f"upsample_{step}")(x), skips.pop()], 1)
            x = layer(f"decoderlayer_{step}")(x)
        return layer("output_proj")(x)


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
