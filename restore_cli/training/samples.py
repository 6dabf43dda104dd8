"""Folders -> seeded training and validation patches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from restore_cli.data import datasets
from restore_cli.data.degrade import SYNTHESES, noise
from restore_cli.data.degrade.common import Pixels, drawing
from restore_cli.data.pairing import Pair
from restore_cli.errors import UsageError
from restore_cli.images.feed import Feed
from restore_cli.system import machine
from restore_cli.training.recipe import Recipe
from restore_cli.training.splits import Splits, by_kind

VALIDATION_SAMPLES = 64
JPEG_BLOCK = 8

Sample = tuple[Pixels, Pixels]


class Samples:
    """Draws (damaged, target) patches, float32 (side, side, 3), from clean photos and pairs."""

    def __init__(self, recipe: Recipe, splits: Splits, smallest_side: int) -> None:
        self.recipe, self.synthesis = recipe, SYNTHESES[recipe.task]
        self.training, self.held_back = by_kind(splits.training), by_kind(splits.validation)
        pairs = splits.training + splits.validation
        some = pairs[:: 1 + len(pairs) // 4]
        typical = max(sum(feed.colour.nbytes for feed in _read(pair)) for pair in some)
        self.cache_size = machine.free_memory() // 3 // typical
        for pair in pairs:
            height, width = self.read(pair)[-1].shape
            if min(height, width) < smallest_side:
                raise UsageError(
                    f"{pair.target} is {width}x{height}, smaller than a patch of {smallest_side} "
                    "pixels. Leave it out or lower --patch."
                )

    @cached_property
    def read(self) -> Callable[[Pair], list[Feed]]:
        return lru_cache(max(4, self.cache_size))(_read)

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets a cache of its own."""
        return {key: value for key, value in vars(self).items() if key != "read"}

    def batch(self, step: int, side: int, size: int) -> list[Sample]:
        rng = default_rng([self.recipe.seed, 0, step])
        return [self._draw(self.training, side, rng) for _ in range(size)]

    def validation(self, side: int) -> list[Sample]:
        rng = default_rng([self.recipe.seed, 1])
        return [self._draw(self.held_back, side, rng) for _ in range(VALIDATION_SAMPLES)]

    def _draw(self, groups: Sequence[list[Pair]], side: int, rng: Generator) -> Sample:
        clean, paired = groups
        group = paired if paired and (not clean or rng.random() < self.recipe.pair_share) else clean
        pair = group[rng.integers(len(group))]
        if pair.input:
            # Mostly on the JPEG grid, where the network meets it in real files.
            grid = JPEG_BLOCK if rng.random() < 0.75 else 1
            damaged, target = self._cut(pair, side, rng, grid=grid)
            return damaged, target
        if self.recipe.gaussian_share and rng.random() < self.recipe.gaussian_share:
            (patch,) = self._cut(pair, side, rng)
            return noise.papers(np.ascontiguousarray(patch), rng)
        side += 2 * self.synthesis.margin
        if rng.random() < 0.015 and not self.synthesis.whole_scene:
            return self.synthesis.damage(drawing(rng, side), rng)
        zoom = rng.uniform(0.4, 1.6) if rng.random() < 0.15 else 1.0
        (patch,) = self._cut(pair, side, rng, zoom=zoom)
        if rng.random() < 0.1 and not self.synthesis.whole_scene:
            patch = patch[..., rng.permutation(3)]
        if rng.random() < 0.1:
            patch = np.minimum(patch * np.float32(rng.uniform(0.15, 1.4)), 1)
        return self.synthesis.damage(np.ascontiguousarray(patch), rng)

    def _cut(
        self, pair: Pair, side: int, rng: Generator, *, zoom: float = 1, grid: int = 1
    ) -> list[Pixels]:
        """The same random, flipped square of each picture."""
        pictures = self.read(pair)
        extent = np.array(pictures[0].shape)
        window = np.full(2, round(side * zoom))
        if self.synthesis.whole_scene:
            window = (extent * rng.uniform(0.55, 1, 2)).astype(int)
        window = np.minimum(window, extent)
        corners = rng.integers(0, extent - window + 1, (rng.integers(1, 3), 2)) // grid * grid
        top, left = max(corners, key=lambda corner: _detail(pictures[-1].colour, corner, window))
        mirror, flip, turn = rng.random(3) < (0.5, *[0 if self.synthesis.upright else 0.5] * 2)
        patches = []
        for picture in pictures:
            patch = picture[top : top + window[0], left : left + window[1]].shown()
            patch = patch.repeat(3, 2) if patch.shape[2] == 1 else patch
            if (window != side).any():
                method = cv2.INTER_AREA if window.min() > side else cv2.INTER_CUBIC
                patch = cv2.resize(patch, (side, side), interpolation=method).clip(0, 1)
            patch = patch[:: -1 if flip else 1, :: -1 if mirror else 1]
            patches.append(patch.swapaxes(0, 1) if turn else patch)
        return patches


def _detail(picture: np.ndarray, corner: np.ndarray, window: np.ndarray) -> float:
    """Flat patches are common and teach little, so the busier of two is often taken."""
    (top, left), (bottom, right) = corner, corner + window
    rows = picture[top:bottom:8, left:right, picture.shape[2] // 2].astype(np.float32)
    return float(np.abs(np.diff(rows)).mean())


def _read(pair: Pair) -> list[Feed]:
    """The input, if any, and the target, exposed as the input will be when it is restored."""
    feeds = [Feed.of(datasets.read(path)) for path in (pair.input, pair.target) if path]
    if pair.input:
        given, target = feeds
        if given.shape != target.shape:
            sizes = ["{1}x{0}".format(*feed.shape) for feed in feeds]
            raise UsageError(f"{pair.input} is {sizes[0]}, but {pair.target} is {sizes[1]}.")
        if given.colour.dtype == target.colour.dtype:
            feeds[1] = replace(target, exposure=given.exposure)
    return feeds
