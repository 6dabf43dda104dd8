"""Maps as the kernels take them, and the rectangles that the workers share."""

import math
from collections.abc import Callable
from itertools import pairwise, product

import torch
from torch import Tensor

from restore_cli.models.layers.layout import to_bhwc
from restore_cli.system import workers

Region = tuple[int, int, int, int]
"""Top, bottom, left, right."""


def checked(x: Tensor, width: int) -> Tensor:
    """(B, C, H, W) -> contiguous (B, H, W, C). The kernels rely on this check alone."""
    if x.ndim != 4 or x.shape[1] != width or x.dtype != torch.float32 or not x.is_cpu:
        raise ValueError(
            f"Expected float32 (B, {width}, H, W) on the CPU, "
            f"not {x.dtype} {tuple(x.shape)} on {x.device}."
        )
    return to_bhwc(x).contiguous()


def regions(height: int, columns: int, *, widest: int, step: int = 1) -> list[Region]:
    """Equal strips of at most `widest`, cut across until each worker gets as many as the others.

    Edges are multiples of `step`.
    """
    across, down, share = math.ceil(columns / widest), 1, workers.share()
    while down * across % share and down * across < 8 * share and height >= 4 * step * (down + 1):
        down += 1

    def spans(length: int, parts: int) -> list[tuple[int, int]]:
        units = math.ceil(length / step)
        return list(pairwise(min(length, units * i // parts * step) for i in range(parts + 1)))

    return [(*a, *b) for a, b in product(spans(height, down), spans(columns, across))]


def each_region(function: Callable[[int, Region], object], batch: int, parts: list[Region]) -> None:
    """Call `function(picture, region)` on the workers."""
    workers.run(lambda item: function(*item), list(product(range(batch), parts)))
