"""Folders -> seeded training and validation patches."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from restore_cli import images
from restore_cli.data import datasets
from restore_cli.data.degrade import SYNTHESES, noise
from restore_cli.data.degrade.common import Pixels, drawing
from restore_cli.data.pairing import Pair
from restore_cli.errors import UsageError
from restore_cli.system import machine
from restore_cli.training.course import check_count, hold_back
from restore_cli.training.recipe import Recipe

VALIDATION_SAMPLES = 48
JPEG_BLOCK = 8

Sample = tuple[Pixels, Pixels]


class Samples:
    """Draws (damaged, target) patches, float32 (side, side, 3), from clean photos and pairs."""

    def __init__(self, recipe: Recipe, smallest_side: int) -> None:
        self.recipe, self.synthesis = recipe, SYNTHESES[recipe.task]
        found = [
            pair
            for folder in recipe.data
            for pair in datasets.find(Path(folder), training=True).pairs
        ]
        check_count(found, recipe.data)
        typical = max(_read(pair.target).nbytes for pair in found[:: len(found) // 4])
        self.read = lru_cache(max(8, machine.free_memory() // 3 // typical))(_read)
        for pair in found:
            self._check(pair, smallest_side)
        rng = default_rng(recipe.seed)
        groups = [p for p in found if not p.input], [p for p in found if p.input]
        self.training, self.held_back = zip(*(hold_back(g, rng) for g in groups), strict=True)
        if not any(self.held_back):
            raise UsageError("Training needs pairs of at least two different clean pictures.")

    def _check(self, pair: Pair, smallest_side: int) -> None:
        height, width = self.read(pair.target).shape[:2]
        if pair.input and (other := self.read(pair.input).shape[:2]) != (height, width):
            raise UsageError(
                f"{pair.input} is {other[1]}x{other[0]}, but {pair.target} is {width}x{height}."
            )
        if min(height, width) < smallest_side:
            raise UsageError(
                f"{pair.target} is {width}x{height}, smaller than a patch of {smallest_side} "
                "pixels. Leave it out or lower --patch."
            )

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
            damaged, target = self._cut([pair.input, pair.target], side, rng, grid=grid)
            return damaged, target
        if self.recipe.gaussian_share and rng.random() < self.recipe.gaussian_share:
            (patch,) = self._cut([pair.target], side, rng)
            return noise.papers(patch, rng), patch
        side += 2 * self.synthesis.margin
        if rng.random() < 0.015 and not self.synthesis.whole_scene:
            return self.synthesis.damage(drawing(rng, side), rng)
        zoom = rng.uniform(0.4, 1.6) if rng.random() < 0.15 else 1.0
        (patch,) = self._cut([pair.target], side, rng, zoom=zoom)
        if rng.random() < 0.1 and not self.synthesis.whole_scene:
            patch = patch[..., rng.permutation(3)]
        if rng.random() < 0.1:
            patch = np.minimum(patch * np.float32(rng.uniform(0.15, 1.4)), 1)
        return self.synthesis.damage(np.ascontiguousarray(patch), rng)

    def _cut(
        self, paths: list[Path], side: int, rng: Generator, *, zoom: float = 1, grid: int = 1
    ) -> list[Pixels]:
        """The same random, flipped square of each picture."""
        pictures = [self.read(path) for path in paths]
        extent = np.array(pictures[0].shape[:2])
        window = np.full(2, round(side * zoom))
        if self.synthesis.whole_scene:
            window = (extent * rng.uniform(0.55, 1, 2)).astype(int)
        window = np.minimum(window, extent)
        top, left = rng.integers(0, extent - window + 1) // grid * grid
        mirror, flip, turn = rng.random(3) < (0.5, *[0 if self.synthesis.upright else 0.5] * 2)
        patches = []
        for picture in pictures:
            patch = picture[top : top + window[0], left : left + window[1]]
            patch = images.convert_depth(patch, np.float32)
            if (window != side).any():
                method = cv2.INTER_AREA if window.min() > side else cv2.INTER_CUBIC
                patch = cv2.resize(patch, (side, side), interpolation=method).clip(0, 1)
            patch = patch[:: -1 if flip else 1, :: -1 if mirror else 1]
            patches.append(patch.swapaxes(0, 1) if turn else patch)
        return patches


def _read(path: Path) -> np.ndarray:
    return datasets.read(path).rgb
