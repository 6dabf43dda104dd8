"""Plans overlapping tiles, and blends their results into a picture as they arrive."""

import math
import threading
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from restore_cli.errors import UsageError

SMALLEST_TILE = 64
MOST_IN_A_BATCH = 8
SIDE_BY_SIDE_BYTES = 1 << 30  # larger tiles keep every core busy by themselves


class Traits(Protocol):
    """What a network says about its tiles."""

    multiple: int
    alignment: int
    tile: int
    overlap: int
    bytes_per_pixel: int


class Box(NamedTuple):
    rows: slice
    columns: slice

    @classmethod
    def whole(cls, shape: tuple[int, int]) -> "Box":
        return cls(slice(0, shape[0]), slice(0, shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def within(self, outer: "Box") -> "Box":
        """This part of `outer`, in the coordinates that `outer` is given in."""
        pairs = zip(self, outer, strict=True)
        return Box(*(slice(o.start + part.start, o.start + part.stop) for part, o in pairs))


@dataclass(frozen=True)
class Plan:
    rows: list[slice]
    columns: list[slice]
    together: int
    """How many tiles the memory holds at once."""

    @classmethod
    def fitting(cls, rows: list[slice], columns: list[slice], pixels: int) -> "Plan":
        """With as many tiles together as have no more than `pixels`."""
        together = pixels // (rows[0].stop * columns[0].stop)
        return cls(rows, columns, max(1, min(together, MOST_IN_A_BATCH, len(rows) * len(columns))))

    @property
    def pixels(self) -> int:
        """How many are worked on at once."""
        return math.prod(self.tile_shape) * self.together

    @cached_property
    def boxes(self) -> list[Box]:
        return [Box(*pair) for pair in product(self.rows, self.columns)]

    @property
    def tile_shape(self) -> tuple[int, int]:
        """Only the last tile of a row or column can be smaller, by less than the alignment."""
        return self.rows[0].stop, self.columns[0].stop


def check(traits: Traits, tile: int | None, overlap: int | None) -> None:
    smallest = max(traits.multiple, 2 * traits.alignment)
    if (tile or 0) < 0 or (overlap or 0) < 0:
        raise UsageError("The tile size and the overlap cannot be negative.")
    if tile and tile < smallest:
        raise UsageError(f"Tile size {tile} is below this model's smallest, {smallest}.")
    if tile != 0 and overlap is not None and overlap >= (size := tile or traits.tile):
        raise UsageError(
            f"Overlap {overlap} must be smaller than the tile size {size}. "
            f"Try an overlap of {size // 8}."
        )


def spans(length: int, *, tile: int, overlap: int, traits: Traits) -> list[slice]:
    """The fewest equal tiles of at most `tile` that overlap by `overlap` or more, evenly spread."""
    if length <= tile:
        return [slice(0, length)]
    step = traits.alignment
    units, largest = (
        math.ceil(length / step),
        max(1, tile // traits.multiple) * traits.multiple // step,
    )
    shared = min(math.ceil(overlap / step), largest - 1)
    count = math.ceil((units - shared) / (largest - shared))
    size = math.ceil((units + (count - 1) * shared) / count * step / traits.multiple)
    size = size * traits.multiple // step
    starts = (index * (units - size) // max(1, count - 1) for index in range(count))
    return [slice(start * step, min((start + size) * step, length)) for start in starts]


def strided(length: int, window: int, stride: int) -> list[slice]:
    """Windows a fixed stride apart, the last moved back to end at the edge."""
    last = max(length - window, 0)
    return [slice(start, min(start + window, length)) for start in (*range(0, last, stride), last)]


def plan(
    height: int,
    width: int,
    traits: Traits,
    *,
    pixel_bytes: int,
    memory: int,
    tile: int | None = None,
    overlap: int | None = None,
    prefer_whole: bool = False,
) -> Plan:
    """`tile` and `overlap` are the user's wishes; a tile of 0 is the whole picture."""
    affordable = max(memory // pixel_bytes, SMALLEST_TILE**2)
    if tile is None:
        area = math.prod(
            math.ceil(side / traits.multiple) * traits.multiple for side in (height, width)
        )
        side = min(traits.tile, math.isqrt(affordable))
        tile = (
            0 if area <= (affordable if prefer_whole else side**2) else max(side, traits.multiple)
        )
    if not tile:
        return Plan([slice(0, height)], [slice(0, width)], 1)
    overlap = min(traits.overlap, tile // 4) if overlap is None else overlap
    if overlap >= tile:  # the tile has shrunk for lack of memory
        overlap = tile // 4
    rows, columns = (spans(n, tile=tile, overlap=overlap, traits=traits) for n in (height, width))
    room = min(affordable, SIDE_BY_SIDE_BYTES // traits.bytes_per_pixel)
    return Plan.fitting(rows, columns, room)


class Blender:
    """Feathers float (h, w, C) tiles together.

    Tiles may come from any thread in any order. Only the overlaps that still wait for a
    neighbour are kept, never a float copy of the picture.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._early: dict[int, np.ndarray] = {}
        self._next = 0
        self._left: np.ndarray | None = None
        self._above: dict[int, np.ndarray] = {}

    def add(self, index: int, tile: np.ndarray) -> list[tuple[Box, np.ndarray]]:
        """Returns the parts now finished. `index` counts in `plan.boxes`; `tile` is reused."""
        finished = []
        with self._lock:
            self._early[index] = tile
            while self._next in self._early:
                row, column = divmod(self._next, len(self._plan.columns))
                finished.append(self._blend(row, column, self._early.pop(self._next)))
                self._next += 1
        return finished

    def _blend(self, row: int, column: int, tile: np.ndarray) -> tuple[Box, np.ndarray]:
        columns, tile, self._left = _join(
            self._plan.columns, column, tile.swapaxes(0, 1), self._left
        )
        above = self._above.get(column)
        rows, tile, self._above[column] = _join(self._plan.rows, row, tile.swapaxes(0, 1), above)
        return Box(rows, columns), tile


def _join(
    along: list[slice], index: int, tile: np.ndarray, before: np.ndarray | None
) -> tuple[slice, np.ndarray, np.ndarray]:
    """Fade from the previous tile's end into this tile, along the first axis.

    Returns where the finished part lies, that part, and the end that the next tile overlaps.
    """
    if before is not None and (shared := len(before)):
        position = (np.arange(shared, dtype=np.float32) + 0.5) / shared
        # A tile is worst near its edge, where it saw padding, so that part counts for nothing.
        weight = np.clip(position * 1.5 - 0.25, 0, 1)[:, None, None]
        tile[:shared] = before + (tile[:shared] - before) * weight
    start = along[index].start
    stop = along[index + 1].start if index + 1 < len(along) else along[index].stop
    return slice(start, stop), tile[: stop - start], tile[stop - start :].copy()
