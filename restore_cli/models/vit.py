"""The vision transformer of SETR and DINOv2."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Block
from restore_cli.models.cells import each, is_split
from restore_cli.models.layers.layout import to_bchw, to_tokens
from restore_cli.models.products import Linear, long_attention
from restore_cli.system import workers

HEAD_WIDTH = 64
FEWEST_TOKENS = 96  # in one worker's piece; with fewer it would mostly be reading weights
MOST_TOKENS = 1200
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

layer_norm = partial(nn.LayerNorm, eps=1e-6)


def normalised(image: Tensor) -> Tensor:
    """RGB in [0, 1] -> ImageNet's zero mean and unit deviation."""
    mean, deviation = (image.new_tensor(values)[:, None, None] for values in (MEAN, DEVIATION))
    return (image - mean) / deviation


def _piece_count(length: int) -> int:
    return max(min(workers.share(), length // FEWEST_TOKENS), math.ceil(length / MOST_TOKENS))


class Layer(Block):
    """Works on a sequence in pieces, one for each worker. The running sum stays in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = layer_norm(width), layer_norm(width)
        self.qkv, self.proj = Linear(width, 3 * width), Linear(width, width)
        self.fc1, self.fc2 = Linear(width, 4 * width), Linear(4 * width, width)

    def forward(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        dtype = self.qkv.weight.dtype

        def project(x: Tensor) -> Tensor:
            """(3, B, heads, N, HEAD_WIDTH)"""
            qkv = self.qkv(self.norm1(x.to(dtype)))
            return qkv.unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)

        projected = each(project, pieces, like=pieces[0])
        keys, values = torch.cat([qkv[1:] for qkv in projected], 3)

        def finish(index: int) -> Tensor:
            heard = long_attention(projected[index][0], keys, values)
            x = pieces[index] + self.proj(heard.transpose(1, 2).flatten(2))
            return x.add_(self.fc2(self.fc1(self.norm2(x.to(dtype)), gelu=True)))

        return each(finish, range(len(pieces)), like=pieces[0])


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
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, image: Tensor) -> list[Tensor]:
        """Normalised (B, 3, H, W) -> (B, rows, columns, width) after each quarter of the layers."""
        patches = self.patch_embed(image.to(self.pos_embed.dtype))
        rows, columns = patches.shape[2:]
        x = to_tokens(patches) + self._positions(rows, columns)
        if self.class_token:
            first = self.cls_token.float() + self.pos_embed[:, :1]
            x = torch.cat([first.expand(len(x), -1, -1), x], 1)
        pieces: Sequence[Tensor] = x.tensor_split(_piece_count(x.shape[1]) if is_split(x) else 1, 1)
        taps = []
        for number, layer in enumerate(self.layers, 1):
            pieces = layer(pieces)
            if number % (len(self.layers) // 4) == 0:
                grid = torch.cat(list(pieces), 1)[:, self.class_token :]
                taps.append(grid.unflatten(1, (rows, columns)).to(patches.dtype))
        return taps

    def _positions(self, rows: int, columns: int) -> Tensor:
        table = self.pos_embed[:, 1:].float()
        square = to_bchw(table.unflatten(1, (math.isqrt(table.shape[1]), -1)))
        return to_tokens(F.interpolate(square, (rows, columns), mode=self.stretching))
