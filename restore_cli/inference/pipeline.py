"""One picture through a list of steps: planned once, float between the steps, rounded once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from restore_cli.errors import ImageError, UsageError
from restore_cli.images import Picture, convert_depth
from restore_cli.images.feed import Feed
from restore_cli.inference.loop import OnProgress, Progress
from restore_cli.inference.restoring import RestoringLoop, Step
from restore_cli.inference.tiling import Box

COPIES_HELD = 3  # of a picture: the input, the result, and a decoder's or an encoder's

Crop = tuple[int, int, int, int]


@dataclass(frozen=True)
class Result:
    picture: Picture
    tiles: int
    change_db: float
    """The PSNR between result and input as the models saw them: the higher, the less was done.
    Not a number if no model ran."""
    steps: tuple[str, ...]
    """The tasks that ran, in order."""


class Pipeline:
    """The plan for one picture, ready to `run`. Alpha and metadata go around the networks."""

    def __init__(
        self,
        steps: Sequence[Step],
        picture: Picture,
        *,
        right: Picture | None,
        crop: Crop | None,
        clip: bool,
    ) -> None:
        _check_views(steps, picture, right)
        self.picture, self.right, self.clip = picture, right, clip
        self.original = picture.crop(*crop) if crop else picture
        self.tasks = tuple(step.task for step in steps if step.options.strength)
        self.steps = [part for step in steps for part in step.passes()]
        x, y, width, height = crop or (0, 0, *picture.size)
        region = Box(slice(y, y + height), slice(x, x + width))
        # The steps before one that judges the whole scene must restore all of it.
        cut = max((i for i, step in enumerate(self.steps) if step.needs_scene), default=0)
        whole, cropped = Box.whole(picture.size[::-1]), Box.whole(region.shape)
        regions = [whole] * cut + [region] + [cropped] * (len(self.steps) - cut - 1)
        floats = 4 * picture.colour[regions[0]].size * min(2, len(regions) - 1)
        held = COPIES_HELD * picture.pixels.nbytes + floats
        self.stages = [
            (s, r, s.plan(r.shape, held)) for s, r in zip(self.steps, regions, strict=False)
        ]
        tiles = [plan.pixels * step.engine.bytes_per_pixel for step, _, plan in self.stages]
        self.working_bytes = floats + max(tiles, default=0)
        """The memory that running takes, beside the copies of the picture."""

    def run(self, on_progress: OnProgress | None = None) -> Result:
        result = replace(self.original, pixels=self.original.pixels.copy())
        if not self.steps:
            return Result(result, 0, math.nan, ())
        progress = Progress([plan for *_, plan in self.stages], on_progress)
        feeds, source, notes = self._feeds(), self.picture.colour, []
        parts = dict.fromkeys(part for step in self.steps for part in step.parts)
        coverage = {part: part(self.picture) for part in parts}
        if not all(covered.any() for covered in coverage.values()):
            notes.append("nothing in it is of the classes to restore")
        before, exact = feeds[0], np.result_type(source, np.float32)
        for count, (step, region, plan) in enumerate(self.stages, 1):
            shape = (*region.shape, source.shape[2])
            output = result.colour if count == len(self.stages) else np.empty(shape, exact)
            covered = [coverage[part] for part in step.parts]
            loop = RestoringLoop(
                step, plan, feeds, source=source, region=region, output=output, coverage=covered
            )
            loop.run(progress)
            if step.engine.network.in_channels == 1 and before.colour.shape[2] == 3:
                notes.append("the model is grey, so it ran on each colour channel in turn")
            if loop.plan.tile_shape != plan.tile_shape:
                notes.append(f"memory ran out, so tiles shrank to {max(loop.plan.tile_shape)}")
            before, source = before[region], output
            coverage = {part: covered[region] for part, covered in coverage.items()}
            feeds = [before.showing(output)]
        change = loop.mean_squared_change if count == 1 else _mean_squared(before, feeds[0])
        change_db = -10 * math.log10(change) if change else math.inf
        _keep_nodata(result, self.original)
        return Result(result.noting(*dict.fromkeys(notes)), progress.total, change_db, self.tasks)

    def _feeds(self) -> list[Feed]:
        hazy = any(step.needs_scene for step in self.steps)
        feed = Feed.of(self.picture, adapt=self.steps[0].options.adapt, hazy=hazy, clip=self.clip)
        if not self.right or self.steps[0].engine.network.in_channels != 6:
            return [feed]
        colour = convert_depth(self.right.colour, feed.colour.dtype)
        return [feed, replace(feed, colour=colour, hidden=self.right.hidden)]


def _check_views(steps: Sequence[Step], picture: Picture, right: Picture | None) -> None:
    first, *later = (step.engine.network.in_channels == 6 for step in steps)
    if any(later) or (first and steps[0].options.strength > 1):
        raise UsageError("A dual-pixel model can only run once, as the first step.")
    if right and not first:
        raise UsageError("Only a dual-pixel model takes a right view.")
    if first and not right:
        raise UsageError("This dual-pixel model needs the right view too (--right).")
    if right and right.size != picture.size:
        raise ImageError("its right view is {}x{}, not {}x{}".format(*right.size, *picture.size))


def _mean_squared(before: Feed, after: Feed) -> float:
    pairs = zip(before.bands(), after.bands(), strict=True)
    energy = sum(float(np.square(a.exposed() - b.exposed()).mean(2).sum()) for a, b in pairs)
    hidden = 0 if before.hidden is None else int(before.hidden.sum())
    return energy / max(1, math.prod(before.shape) - hidden)


def _keep_nodata(result: Picture, original: Picture) -> None:
    """GDAL reads it band by band, so each such sample stays. One that has become the no-data
    value takes the next, towards what it was."""
    if (nodata := result.metadata.nodata) is None:
        return
    with np.errstate(over="ignore"):
        np.copyto(result.colour, original.colour, where=(missing := original.colour == nodata))
        holes = (result.colour == nodata) & ~missing
    now, before = result.colour[holes], original.colour[holes]
    is_float = now.dtype.kind == "f"
    result.colour[holes] = (
        np.nextafter(now, before) if is_float else np.where(before > now, now + 1, now - 1)
    )
