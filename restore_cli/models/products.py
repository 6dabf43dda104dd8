"""Matrix products and attention, each by the route that is fastest where it runs.

In inference on an x86 CPU that is oneDNN: torch's default library runs at half its rate on AMD's
processors, and the fused attention kernel, which is built on that library, at a quarter in bf16.
"""

import platform
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.cells import is_split

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


@cache
def _onednn_types() -> tuple[torch.dtype, ...]:
    if not HAS_ONEDNN:
        return ()
    return (torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _on_onednn(x: Tensor) -> bool:
    return is_split(x) and x.dtype in _onednn_types()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    if _on_onednn(x):
        then: tuple = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, *then)
    x = F.linear(x, weight, bias)
    return F.gelu(x) if gelu else x


class Linear(nn.Linear):
    def forward(self, x: Tensor, *, gelu: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, gelu=gelu)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1 convolution of a channels-last map."""
    if _on_onednn(x):
        return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    return F.conv2d(x, weight, bias)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """`a.mT @ b`, laid out so that oneDNN needs no transposed copy of a long `a`."""
    left, right = (x.contiguous().flatten(0, -3).squeeze(0) for x in (a, b))
    return (left.mT @ right).view(*a.shape[:-2], a.shape[-1], b.shape[-1])


def long_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(B, heads, N, C) each. One head at a time keeps the logits in the cache."""
    if not _on_onednn(q):
        return F.scaled_dot_product_attention(q, k, v)
    heads = zip(*(x.flatten(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v)), strict=True)
    heard = [linear(linear(a, b).softmax(-1), c.T) for a, b, c in heads]
    return torch.stack(heard).view(q.shape)


def short_attention(qkv: Tensor, bias: Tensor) -> Tensor:
    """(3, windows, heads, N, C), with a (1, heads, N, N) bias on the logits."""
    if qkv.dtype != torch.bfloat16 or not _on_onednn(qkv):
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], bias)
    q, k, v = qkv.contiguous()
    logits = torch.add(bias.mT.contiguous(), k @ q.mT, alpha=q.shape[-1] ** -0.5)
    return logits.softmax(-2).mT @ v  # a softmax down short columns fills the vector registers
