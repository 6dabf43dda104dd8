"""Depthwise deformable 3x3 convolution in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.models.layers.layout import to_bchw, to_bhwc


def deformable_depthwise(x: Tensor, offsets: Tensor, weight: Tensor, limit: int) -> Tensor:
    """x (B, C, H, W); offsets (B, 18, H, W), vertical before horizontal; weight (C, 1, 3, 3).

    All channels share the offsets, so a bilinear sample is a weighted sum of four rows of a
    (pixels, channels) table, which is what `embedding_bag` computes. Offsets are clamped to
    `limit`, so a border of zeros takes the place of every bounds check.
    """
    batch, channels, height, width = x.shape
    border = limit + 2
    table = F.pad(to_bhwc(x).float(), (0, 0, *[border] * 4))
    stride = table.shape[2]
    index = torch.arange(table.shape[:3].numel(), dtype=torch.int32, device=x.device)
    centres = index.view(table.shape[:3])[:, border:-border, border:-border].flatten()
    taps = index.new_tensor([row * stride + column for row in (-1, 0, 1) for column in (-1, 0, 1)])

    shifts = offsets.float().clamp(-limit, limit).nan_to_num().transpose(0, 1).reshape(9, 2, -1)
    whole = shifts.floor()
    down, right = (shifts - whole).unbind(1)
    corner = (whole[:, 0] * stride + whole[:, 1]).int() + centres + taps[:, None]
    corners = torch.stack([corner, corner + 1, corner + stride, corner + (stride + 1)], -1)
    both = down * right
    shares = torch.stack([1 - down - right + both, right - both, down - both, both], -1)

    table, kernel = table.view(-1, channels), weight.float().view(channels, 9).T.contiguous()
    total = table.new_zeros(len(centres), channels)
    for tap in range(9):
        sampled = F.embedding_bag(corners[tap], table, per_sample_weights=shares[tap], mode="sum")
        total.addcmul_(sampled, kernel[tap])
    return to_bchw(total.view(batch, height, width, channels)).to(x.dtype)
