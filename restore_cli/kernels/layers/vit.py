"""The vision transformer's block, with its tokens shared among the workers.

Its products are large enough for a library, on weights as they lie in their file. With AVX-512
that is oneDNN, since torch's default one uses only AVX2 on AMD's processors.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from torch.nn import functional as F

from restore_cli.models.base import Block
from restore_cli.models.layers.vit import HEAD_WIDTH, ViTBlock
from restore_cli.system import workers

USES_ONEDNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
FEWEST_TOKENS = 96  # in one worker's piece; with fewer it would mostly be reading weights
MOST_TOKENS = 1200


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    if USES_ONEDNN:
        then: tuple = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, *then)
    x = F.linear(x, weight, bias)
    return F.gelu(x) if gelu else x


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(B, heads, N, C) each. One head at a time keeps the logits in the cache."""
    if not USES_ONEDNN:
        return F.scaled_dot_product_attention(q, k, v)
    heads = zip(*(x.flatten(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v)), strict=True)
    return torch.stack([linear(linear(a, b).softmax(-1), c.T) for a, b, c in heads]).view(q.shape)


class SharedViTBlock(Block):
    def __init__(self, block: ViTBlock, dtype: torch.dtype) -> None:
        super().__init__()
        self.block, self.dtype = block, dtype

        def prepared(layer: nn.Linear) -> Callable[..., Tensor]:
            return partial(linear, weight=layer.weight.to(dtype), bias=layer.bias.to(dtype))

        self.qkv, self.proj, self.fc1, self.fc2 = map(
            prepared, (block.qkv, block.proj, block.fc1, block.fc2)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens, out = x.shape[1], torch.empty_like(x)
        count = max(min(workers.share(), tokens // FEWEST_TOKENS), math.ceil(tokens / MOST_TOKENS))
        pieces, results = x.tensor_split(count, 1), out.tensor_split(count, 1)

        def project(x: Tensor) -> Tensor:
            """(3, B, heads, N, HEAD_WIDTH)"""
            qkv = self.qkv(self.block.norm1(x).to(self.dtype))
            return qkv.unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)

        projected = workers.run(project, pieces)
        keys, values = torch.cat([qkv[1:] for qkv in projected], 3)

        def finish(index: int) -> None:
            mixed = attention(projected[index][0], keys, values)
            x = pieces[index] + self.proj(mixed.transpose(1, 2).flatten(2))
            hidden = self.fc1(self.block.norm2(x).to(self.dtype), gelu=True)
            torch.add(x, self.fc2(hidden), out=results[index])

        workers.run(finish, range(count))
        return out
