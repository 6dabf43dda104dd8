"""Views of a feature map. Maps are (B, C, H, W) in channels-last memory, so none is a copy."""

from torch import Tensor


def to_bchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def to_bhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H * W, C)"""
    return to_bhwc(x).flatten(1, 2)
