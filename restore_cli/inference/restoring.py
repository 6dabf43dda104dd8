"""One model on one picture: cut into tiles, run, and blend the changes onto the stored values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.engine import Engine
from restore_cli.images import Picture
from restore_cli.images.feed import Feed
from restore_cli.inference import overview, tiling
from restore_cli.inference.loop import OnAdvance, TileLoop
from restore_cli.inference.overview import Overview
from restore_cli.inference.tiling import Box, Plan
from restore_cli.models.layers.layout import to_bchw, to_bhwc

SMALL_JOB_BYTES = 32 << 20  # not worth asking the system how much memory is free


@dataclass(frozen=True)
class Options:
    tile: int | None = None
    overlap: int | None = None
    strength: float = 1.0
    needs_scene: bool = False
    prefer_whole: bool = False
    adapt: bool = True
    scales: tuple[float, ...] = (1.0,)
    flip: bool = False


Part = Callable[[Picture], np.ndarray]
"""Finds how much of each pixel is to be restored: uint8 (H, W), with 255 for all of it."""


class Step(NamedTuple):
    task: str
    engine: Engine
    options: Options
    parts: tuple[Part, ...] = ()

    @property
    def needs_scene(self) -> bool:
        return self.options.needs_scene or bool(self.engine.network.thumbnail_side)

    def passes(self) -> list["Step"]:
        """None at strength 0. Strength beyond 1 is that much of a second pass over the result."""
        shares = (
            min(self.options.strength - done, 1) for done in range(math.ceil(self.options.strength))
        )
        return [self._replace(options=replace(self.options, strength=share)) for share in shares]

    def plan(self, shape: tuple[int, int], held: int, tile: int | None = None) -> Plan:
        """`held` is the bytes of all the copies of the picture, most of them yet to be made."""
        engine, options = self.engine, self.options
        if engine.allowance is not None or engine.batches_tiles:
            memory = engine.room(held)
        elif math.prod(shape) * engine.bytes_per_pixel > SMALL_JOB_BYTES:
            memory = engine.room() - held // 3
        else:
            memory = 2 * SMALL_JOB_BYTES
        return tiling.plan(
            *shape,
            engine.network,
            pixel_bytes=engine.bytes_per_pixel,
            memory=memory,
            tile=tile or options.tile,
            overlap=options.overlap,
            prefer_whole=options.prefer_whole,
        )


class RestoringLoop(TileLoop):
    """Writes the restored `region` of `source` to `output`, in stored values.

    `feeds` show `source` to the network; a dual-pixel model has a second, the right view.
    `coverage` holds what the step's parts found in `source`.
    """

    def __init__(
        self,
        step: Step,
        plan: Plan,
        feeds: list[Feed],
        *,
        source: np.ndarray,
        region: Box,
        output: np.ndarray,
        coverage: list[np.ndarray],
    ) -> None:
        super().__init__(step.engine, plan)
        self.step, self.network, self.feeds = step, step.engine.network, feeds
        self.source, self.region, self.output = source, region, output
        self.coverage = coverage

    @property
    def mean_squared_change(self) -> float:
        """Of the visible pixels as the model saw them, at full strength."""
        energy, count = map(math.fsum, zip(*self._energies, strict=True))
        return energy / max(count, 1)

    def start(self) -> None:
        self._energies: list[tuple[float, int]] = []
        self._blender = tiling.Blender(self.plan)
        self._overview = self._estimate_scene()

    def process(self, indices: range, on_advance: OnAdvance) -> None:
        boxes = [self.plan.boxes[index].within(self.region) for index in indices]
        tiles = [_batch_of([feed[box].shown() for feed in self.feeds]) for box in boxes]
        changes = self._changes(tiles, boxes, on_advance)
        for index, box, tile, change in zip(indices, boxes, tiles, changes, strict=True):
            feed, moved = self.feeds[0][box], to_bhwc(change)[0].numpy()
            visible = None if feed.hidden is None else (~feed.hidden).view(np.uint8)
            count = math.prod(feed.shape) if visible is None else np.count_nonzero(visible)
            self._energies.append(
                (cv2.norm(moved, cv2.NORM_L2SQR, visible), count * moved.shape[2])
            )
            shown = to_bhwc(tile)[0, ..., : moved.shape[2]].numpy()
            stored = feed.stored_change(shown, moved)
            stored *= self.step.options.strength
            for finished in self._blender.add(index, stored):
                self._write(*finished)

    def smaller_tiles(self) -> Plan | None:
        side, smallest = max(self.plan.tile_shape), max(tiling.SMALLEST_TILE, self.network.multiple)
        if side <= smallest:
            return None
        return self.step.plan(self.region.shape, 0, max(smallest, side * 2 // 3))

    def _write(self, box: Box, change: np.ndarray) -> None:
        source = self.source[box.within(self.region)]
        for covered in self.coverage:
            change = change * (covered[box.within(self.region)][..., None] / np.float32(255))
        with np.errstate(invalid="ignore", over="ignore"):
            values = source + change
            if source.dtype == np.float64 and not self.feeds[0].exposure.black:
                # The change is of the float32 value; on any other, it could overshoot 0 or 1.
                np.copyto(values, source.astype(np.float32) + change, where=change != 0)
        if self.output.dtype.kind != "f":
            limits = np.iinfo(self.output.dtype)
            np.rint(values.clip(limits.min, limits.max, out=values), out=values)
        self.output[box] = values

    def _estimate_scene(self) -> Overview | None:
        shape, tile_shape = self.feeds[0].shape, self.plan.tile_shape
        if side := self.network.thumbnail_side:
            thumbnail = _batch_of([self.feeds[0].resized(side, side)])
            return Overview(self.engine.estimate_scene(thumbnail.expand(-1, 3, -1, -1)), shape)
        if self.step.needs_scene and tile_shape != shape:
            reduced = overview.reduced_shape(*shape, affordable=4 * math.prod(tile_shape))
            small = _batch_of([feed.resized(*reduced) for feed in self.feeds])
            return Overview(self._change(small, self._infer(small, None)), shape)
        return None

    def _changes(
        self, tiles: list[Tensor], boxes: list[Box], on_advance: OnAdvance
    ) -> list[Tensor]:
        """What the model adds to each tile, (1, C, h, w)."""
        if self._overview and self.network.thumbnail_side:
            maps = map(self._overview.enlarged, boxes)
            return list(map(self._change, tiles, map(self.network.restore_pixels, tiles, maps)))
        shape = self.plan.tile_shape
        batch = tiles[0] if len(tiles) == 1 else torch.cat([_padded(t, shape) for t in tiles])
        changes = [
            self._change(tile, result[None, :, : tile.shape[2], : tile.shape[3]])
            for tile, result in zip(tiles, self._infer(batch, on_advance), strict=True)
        ]
        return list(map(self._overview.correct, changes, boxes)) if self._overview else changes

    def _infer(self, batch: Tensor, on_advance: OnAdvance | None) -> Tensor:
        wanted = self.network.in_channels
        if wanted == 1:
            planes = batch.split(1, 1)
            shared = on_advance and (lambda share: on_advance(share / len(planes)))
            return torch.cat([self.engine.run(plane, shared) for plane in planes], 1)
        return self.engine.run(batch.expand(-1, wanted, -1, -1), on_advance)

    def _change(self, tile: Tensor, result: Tensor) -> Tensor:
        channels = self.feeds[0].colour.shape[2]
        result = result.clamp(0, 1)
        if channels < result.shape[1]:
            return (result - tile[:, :3]).mean(1, keepdim=True)
        return result.sub_(tile[:, :channels])


def _batch_of(views: list[np.ndarray]) -> Tensor:
    """(1, C, h, w): one view's own channels, or two views in RGB."""
    pixels = views[0] if len(views) == 1 else np.dstack([Picture(view).rgb for view in views])
    return to_bchw(torch.from_numpy(np.ascontiguousarray(pixels))[None])


def _padded(tile: Tensor, shape: tuple[int, int]) -> Tensor:
    padding = (0, shape[1] - tile.shape[3], 0, shape[0] - tile.shape[2])
    return F.pad(tile, padding, mode="reflect")
