"""The vision transformer of SETR and DINOv2."""

import math
from functools import partial
from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block
from restore_cli.models.layers.layout import to_bchw, to_tokens

HEAD_WIDTH = 64
STRIDE = 16  # the pixels between the features that an encoder gives to a decoder
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

layer_norm = partial(nn.LayerNorm, eps=1e-6)


def normalised(image: Tensor) -> Tensor:
    """RGB in [0, 1] -> ImageNet's zero mean and unit deviation."""
    mean, deviation = (image.new_tensor(values)[:, None, None] for values in (MEAN, DEVIATION))
    return (image - mean) / deviation


class ViTBlock(Block):
    """The running sum stays in float32, whatever the weights' precision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = layer_norm(width), layer_norm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, tokens, C) -> the same"""
        dtype = self.qkv.weight.dtype
        qkv = self.qkv(self.norm1(x.to(dtype)))
        q, k, v = rearrange(qkv, "b n (three h c) -> three b h n c", three=3, c=HEAD_WIDTH)
        mixed = F.scaled_dot_product_attention(q, k, v)
        x = x + self.proj(rearrange(mixed, "b h n c -> b n (h c)"))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x.to(dtype)))))


class ViT(nn.Module):
    """`grid` is the side of the position table, which `stretching` fits to other sizes."""

    def __init__(
        self,
        *,
        width: int,
        depth: int,
        patch: int,
        grid: int,
        class_token: bool = True,
        stretching: Literal["bilinear", "bicubic"] = "bilinear",
    ) -> None:
        super().__init__()
        self.class_token, self.stretching = class_token, stretching
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + grid * grid, width))
        self.patch_embed = nn.Conv2d(3, width, patch, patch)
        self.layers = nn.ModuleList(ViTBlock(width) for _ in range(depth))

    def forward(self, image: Tensor) -> list[Tensor]:
        """Normalised (B, 3, H, W) -> (B, rows, columns, width) after each quarter of the layers."""
        patches = self.patch_embed(image.to(self.pos_embed.dtype))
        rows, columns = patches.shape[2:]
        x = to_tokens(patches) + self._positions(rows, columns)
        if self.class_token:
            first = self.cls_token.float() + self.pos_embed[:, :1]
            x = torch.cat([first.expand(len(x), -1, -1), x], 1)
        taps = []
        for number, layer in enumerate(self.layers, 1):
            x = layer(x)
            if number % (len(self.layers) // 4) == 0:
                grid = x[:, self.class_token :]
                taps.append(grid.unflatten(1, (rows, columns)).to(patches.dtype))
        return taps

    def _positions(self, rows: int, columns: int) -> Tensor:
        table = self.pos_embed[:, 1:].float()
        square = to_bchw(table.unflatten(1, (math.isqrt(table.shape[1]), -1)))
        return to_tokens(F.interpolate(square, (rows, columns), mode=self.stretching))
