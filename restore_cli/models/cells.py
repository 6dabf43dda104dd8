"""Runs a local operation cell by cell, so that its temporaries stay in the processor's cache.

Unlike tiling this is exact: a cell brings a halo as wide as the operation can see. On a GPU
and under autograd the whole map is one cell.
"""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from restore_cli.system import workers

Item = TypeVar("Item")
Result = TypeVar("Result")

CELL_SIDE = 64
SMALLEST_SIDE = 8


class Cell(NamedTuple):
    """A rectangle of a (B, C, H, W) map, and how far its halo reaches."""

    top: int
    bottom: int
    left: int
    right: int
    halo: int

    def cut(self, x: Tensor) -> Tensor:
        """The cell with its halo."""
        top, bottom, left, right, halo = self
        return x[..., max(top - halo, 0) : bottom + halo, max(left - halo, 0) : right + halo]

    def trim(self, piece: Tensor) -> Tensor:
        """Drop the halo from something computed on `cut`."""
        top, bottom, left, right, halo = self
        row, column = min(halo, top), min(halo, left)
        return piece[..., row : row + bottom - top, column : column + right - left]


def is_split(x: Tensor) -> bool:
    """Whether work on `x` is done in pieces, on the workers."""
    return x.is_cpu and not torch.is_grad_enabled()


def each(
    function: Callable[[Item], Result], items: Sequence[Item], *, like: Tensor
) -> list[Result]:
    """`map`, on the workers if that is where work on the tensor `like` is done."""
    return workers.run(function, items) if is_split(like) else list(map(function, items))


def _split(x: Tensor, halo: int, side: int, step: int) -> list[Cell]:
    height, width = x.shape[-2:]
    down = across = 1
    if is_split(x):
        down, across, share = math.ceil(height / side), math.ceil(width / side), workers.share()
        while down * across % share and down * across < 4 * share:  # the same for each worker
            if height // (down + 1) < SMALLEST_SIDE:
                break
            down += 1

    def spans(length: int, parts: int) -> list[tuple[int, int]]:
        return list(pairwise([length // step * part // parts * step for part in range(parts + 1)]))

    rectangles = product(spans(height, down), spans(width, across))
    return [Cell(*rows, *columns, halo) for rows, columns in rectangles]


def scan_cells(
    function: Callable[..., tuple[Sequence[Tensor], Result]],
    *maps: Tensor,
    halo: int = 0,
    side: int = CELL_SIDE,
    scale: float = 1,
) -> tuple[Sequence[Tensor], list[Result]]:
    """Call `function(cell, *pieces) -> (new pieces, extra)`; join the pieces and list the extras.

    The new pieces are `scale` times the size of the old.
    """
    cells = _split(maps[0], halo, side, step=math.ceil(1 / scale))
    if len(cells) == 1:
        whole, extra = function(cells[0], *maps)
        return whole, [extra]
    size = [int(length * scale) for length in maps[0].shape[-2:]]
    joined: list[Tensor] = []
    allocating = threading.Lock()

    def one(cell: Cell) -> Result:
        pieces, extra = function(cell, *(cell.cut(x) for x in maps))
        with allocating:
            if not joined:
                empty = (piece.new_empty(len(piece), *size, piece.shape[1]) for piece in pieces)
                joined.extend(x.permute(0, 3, 1, 2) for x in empty)
        cell = Cell(*(int(edge * scale) for edge in cell))
        for x, piece in zip(joined, pieces, strict=True):
            x[..., cell.top : cell.bottom, cell.left : cell.right] = cell.trim(piece)
        return extra

    return joined, workers.run(one, cells)


def map_cells(
    function: Callable[..., Tensor],
    *maps: Tensor,
    halo: int = 0,
    side: int = CELL_SIDE,
    scale: float = 1,
) -> Tensor:
    """`function(*maps)`, for a function that sees `halo` pixels far."""
    joined, _ = scan_cells(
        lambda _, *pieces: ([function(*pieces)], None), *maps, halo=halo, side=side, scale=scale
    )
    return joined[0]
