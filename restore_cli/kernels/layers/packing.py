"""Weights in the order in which the kernels read them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.kernels.target import HEADER_BYTES, Target


def operand_type(target: Target) -> torch.dtype:
    return torch.bfloat16 if target.bf16 else torch.float32


def pad_parts(x: Tensor, parts: int, target: Target, dim: int = 0) -> Tensor:
    """Fill each of `parts` equal parts of an axis, such as heads, up to whole vectors."""
    split = x.movedim(dim, -1).unflatten(-1, (parts, -1))
    if not (missing := -split.shape[-1] % target.lanes):
        return x
    return F.pad(split, (0, missing)).flatten(-2).movedim(-1, dim)


def pack_layer(
    weight: Tensor, bias: Tensor | None, target: Target, *, outputs: int | None = None
) -> Tensor:
    """(..., outputs, inputs) -> (..., words): the layers that `source.product` describes."""
    *lead, count, inputs = weight.shape
    weight = pad_parts(weight, 1, target, -2).to(operand_type(target))
    weight = F.pad(weight, (0, 1)) if inputs % target.step else weight
    words = weight.reshape(-1).view(torch.int32).view(*weight.shape[:-1], -1)
    rows, steps = words.shape[-2:]
    packed = torch.empty(*lead, HEADER_BYTES // 4 + rows * (steps + 1), dtype=torch.int32)
    packed[..., 0], packed[..., 1] = steps, outputs or count
    body = packed[..., HEADER_BYTES // 4 :].unflatten(-1, (-1, steps + 1, target.lanes))
    body[..., 1:, :] = words.unflatten(-2, (-1, target.lanes)).mT
    if bias is None:
        body[..., 0, :] = 0
    else:
        bias = pad_parts(bias, 1, target, -1).unflatten(-1, (-1, target.lanes))
        body[..., 0, :] = bias.view(torch.int32)
    return packed


def with_bias(layer: nn.Conv2d | nn.Linear) -> Tensor:
    """(outputs, inputs + 1): each output's weights, then its bias, to be rearranged together."""
    weight = layer.weight.flatten(1)
    return torch.cat([weight, weight[:, :1] * 0 if layer.bias is None else layer.bias[:, None]], 1)


def after_norm(norm: nn.LayerNorm, rows: Tensor) -> Tensor:
    """Rows from `with_bias`, made to apply the norm's gain and bias too."""
    weight, bias = rows[:, :-1], rows[:, -1]
    bias = bias if norm.bias is None else bias + weight @ norm.bias
    return torch.cat([weight * norm.weight, bias[:, None]], 1)


def pack_rows(rows: Tensor, target: Target) -> Tensor:
    return pack_layer(rows[:, :-1], rows[:, -1], target)


def pack_taps(rows: Tensor, target: Target) -> Tensor:
    """A depthwise 3x3 from `with_bias` -> (vectors, 10, lanes)"""
    return pad_parts(rows, 1, target).unflatten(0, (-1, target.lanes)).mT.contiguous()
