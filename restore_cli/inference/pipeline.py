"""One picture's pass: cut into tiles, run, blend. Alpha and metadata go around the network."""

import gc
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.engine import Engine, is_out_of_memory
from restore_cli.errors import ImageError, UsageError
from restore_cli.images import Picture, convert_depth, feed
from restore_cli.inference import scene, tiling
from restore_cli.inference.tiling import Box, Plan
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.system import workers

COPIES_HELD = 3  # of a picture: the input, the result, and a decoder's or an encoder's
SMALL_JOB_BYTES = 32 << 20  # not worth asking the system how much memory is free

Crop = tuple[int, int, int, int]
OnProgress = Callable[[float, int], None]
"""Called with the tiles done, in fractions for a deep network, and the number of tiles."""


@dataclass(frozen=True)
class Options:
    tile: int | None = None
    overlap: int | None = None
    strength: float = 1.0
    needs_scene: bool = False
    prefer_whole: bool = False


@dataclass(frozen=True)
class Result:
    picture: Picture
    tiles: int
    change_db: float
    """The PSNR between the model's full result and the input: the higher, the less it did.
    Not a number if the model did not run."""


def plan_for(engine: Engine, options: Options, picture: Picture) -> Plan:
    pixel_bytes, (width, height) = engine.bytes_per_pixel, picture.size
    small = height * width * pixel_bytes <= SMALL_JOB_BYTES and engine.allowance is None
    memory = 2 * SMALL_JOB_BYTES if small else engine.room(COPIES_HELD * picture.pixels.nbytes)
    return tiling.plan(
        height,
        width,
        engine.network,
        pixel_bytes=pixel_bytes,
        memory=memory,
        tile=options.tile,
        overlap=options.overlap,
        prefer_whole=options.prefer_whole,
    )


class Pass:
    """`clip` keeps float values outside [0, 1] from the network and carries them over instead."""

    def __init__(
        self,
        engine: Engine,
        options: Options,
        picture: Picture,
        *,
        right: Picture | None = None,
        crop: Crop | None = None,
        clip: bool = True,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.engine, self.options, self.clip = engine, options, clip
        self.on_progress = on_progress or (lambda *_: None)
        self.network = engine.network
        if (right is not None) != (self.network.in_channels == 6):
            raise UsageError(
                "Only a dual-pixel model takes a right view."
                if right
                else "This dual-pixel model needs the right view too (--right)."
            )
        if right and right.size != picture.size:
            raise ImageError(
                "its right view is {}x{}, not {}x{}".format(*right.size, *picture.size)
            )
        self.scene_views = [picture, right] if right else [picture]
        self.views = [view.crop(*crop) if crop else view for view in self.scene_views]
        self.origin = (crop[1], crop[0]) if crop else (0, 0)
        self.overview: scene.Overview | None = None
        self.lock = threading.Lock()

    def run(self) -> Result:
        picture = self.views[0]
        if self.options.strength == 0:
            return Result(replace(picture, pixels=picture.pixels.copy()), 0, math.nan)
        if self.network.in_channels == 1 and picture.colour.shape[2] == 3:
            picture = picture.noting("the model is grey, so it ran on each colour channel in turn")
        output = picture.pixels.copy()  # before planning, so that its memory is no longer free
        plan = first = plan_for(self.engine, self.options, picture)
        while True:
            try:
                with torch.inference_mode():
                    change = self._run_plan(plan, output)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # the error's traceback holds the failed attempt's tensors
            plan = self._smaller(plan)
        if plan.tile_shape != first.tile_shape:
            picture = picture.noting(f"memory ran out, so tiles shrank to {max(plan.tile_shape)}")
        change_db = -10 * math.log10(change) if change else math.inf
        return Result(replace(picture, pixels=output), len(plan.boxes), change_db)

    def _smaller(self, plan: Plan) -> Plan:
        if plan.together > 1:
            return replace(plan, together=plan.together // 2)
        side, smallest = max(plan.tile_shape), max(tiling.SMALLEST_TILE, self.network.multiple)
        if side <= smallest:
            raise ImageError(f"out of memory, even with tiles of {side} pixels")
        options = replace(self.options, tile=max(smallest, side * 2 // 3))
        return replace(plan_for(self.engine, options, self.views[0]), together=1)

    def _run_plan(self, plan: Plan, output: np.ndarray) -> float:
        """Fill `output`; return the mean squared change."""
        boxes, done = plan.boxes, 0.0
        channels = self.views[0].colour.shape[2]

        def emit(box: Box, part: np.ndarray) -> None:
            output[*box, :channels] = convert_depth(part, output.dtype)

        def advance(tiles: float) -> None:
            nonlocal done
            with self.lock:
                done += tiles
                self.on_progress(min(done, len(boxes)), len(boxes))

        def restore(indices: range, on_advance: Callable[[float], None]) -> float:
            mine = [boxes[index] for index in indices]
            changes = self._changes(mine, plan.tile_shape, on_advance)
            energy = sum(float(change.square().mean()) for change in changes)
            for index, box, change in zip(indices, mine, changes, strict=True):
                blender.add(index, self._apply(change, box))
            return energy

        advance(0)
        (self.overview,) = workers.run(self._look_at_scene, [plan])
        blender = tiling.Blender(plan, emit)
        return sum(self.engine.spread(restore, len(boxes), plan.together, advance)) / len(boxes)

    def _look_at_scene(self, plan: Plan) -> scene.Overview | None:
        width, height = self.scene_views[0].size
        if side := self.network.thumbnail_side:
            thumbnail = self._given([feed.reduced(self.scene_views[0], side, side)])
            maps = self.engine.estimate_scene(thumbnail.expand(-1, 3, -1, -1))
        elif self.options.needs_scene and plan.tile_shape != (height, width):
            shape = scene.overview_shape(height, width, math.prod(plan.tile_shape) * 4)
            given = self._given([feed.reduced(view, *shape) for view in self.scene_views])
            maps = self._change(given, self._infer(given, None))
        else:
            return None
        return scene.Overview(maps, (height, width))

    def _changes(
        self, boxes: list[Box], shape: tuple[int, int], on_advance: Callable[[float], None]
    ) -> list[Tensor]:
        """What the model adds to each tile, (1, C, h, w)."""
        tiles = [self._given([Picture(view.pixels[box]) for view in self.views]) for box in boxes]
        placed = [Box(*map(_shifted, box, self.origin)) for box in boxes]
        if self.network.thumbnail_side and self.overview:
            maps = map(self.overview.enlarged, placed)
            return list(map(self._change, tiles, map(self.network.restore_pixels, tiles, maps)))
        batch = tiles[0] if len(tiles) == 1 else torch.cat([_grown(t, shape) for t in tiles])
        changes = [
            self._change(tile, result[None, :, : tile.shape[2], : tile.shape[3]])
            for tile, result in zip(tiles, self._infer(batch, on_advance), strict=True)
        ]
        return list(map(self.overview.correct, changes, placed)) if self.overview else changes

    def _given(self, views: list[Picture]) -> Tensor:
        """(1, C, h, w): the picture's own channels, or both views in RGB."""
        arrays = [feed.as_given(view, clip=self.clip) for view in views]
        if len(arrays) > 1:
            arrays = [np.concatenate([Picture(array).rgb for array in arrays], axis=2)]
        return to_bchw(torch.from_numpy(np.require(arrays[0], requirements=["C", "W"]))[None])

    def _infer(self, batch: Tensor, on_advance: Callable[[float], None] | None) -> Tensor:
        wanted = self.network.in_channels
        if wanted == 1:
            planes = batch.split(1, 1)
            shared = on_advance and (lambda share: on_advance(share / len(planes)))
            return torch.cat([self.engine.run(plane, shared) for plane in planes], 1)
        return self.engine.run(batch.expand(-1, wanted, -1, -1), on_advance)

    def _change(self, given: Tensor, result: Tensor) -> Tensor:
        channels = self.views[0].colour.shape[2]
        result = result.clamp(0, 1)
        if channels < result.shape[1]:
            return (result - given[:, :3]).mean(1, keepdim=True)
        return result.sub_(given[:, :channels])

    def _apply(self, change: Tensor, box: Box) -> np.ndarray:
        original = Picture(self.views[0].pixels[box])
        tile = to_bhwc(change)[0].numpy()
        tile *= self.options.strength
        if original.alpha is not None:
            tile[original.alpha == 0] = 0
        tile += convert_depth(original.colour, np.float32)
        return tile


def _shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def _grown(tile: Tensor, shape: tuple[int, int]) -> Tensor:
    padding = (0, shape[1] - tile.shape[3], 0, shape[0] - tile.shape[2])
    return F.pad(tile, padding, mode="reflect")
