"""Edges that follow the full-size picture.

As in the fast guided filter (He and Sun, 2015), each neighbourhood of a reduced picture gets a
linear map from colour to membership, and the enlarged maps are applied to the picture itself.
"""

import math
from itertools import product

import cv2
import numpy as np

from restore_cli.images.feed import Feed
from restore_cli.system import workers

BLOCK_SIDE = 256
RIDGE = 1e-3  # the variance of colour that counts as noise
LABEL_RADIUS = 6
RIVAL = 0.1  # the least chance with which a class may still win a pixel
MATTE_SIDE = 384
MATTE_ROUNDS = 2
MATTE_BAND = 8  # how far from the mask's edge, at that size, its pixels are in doubt

Block = tuple[slice, slice]


def blocks(height: int, width: int) -> list[Block]:
    rows, columns = (
        [slice(start, min(start + BLOCK_SIDE, n)) for start in range(0, n, BLOCK_SIDE)]
        for n in (height, width)
    )
    return list(product(rows, columns))


def refined_labels(chances: np.ndarray, feed: Feed) -> np.ndarray:
    """Coarse float32 (classes, h, w) probabilities -> uint8 labels of the picture's size."""
    present = np.flatnonzero(np.bincount(chances.argmax(0).ravel()))
    chances, labels = chances[present], np.empty(feed.shape, np.uint8)
    reduced = feed.for_segmenting(*chances.shape[1:], smooth=True)
    fit = _ColourFit(reduced, np.ones_like(chances[0]), LABEL_RADIUS)
    maps = workers.run(lambda plane: fit(plane)[0], list(chances))

    def pick(block: Block) -> None:
        near = chances[:, *_beneath(block, feed.shape, chances.shape[1:])].max((1, 2))
        first, *others = np.flatnonzero(near >= min(RIVAL, near.max()))
        labels[block] = present[first]
        if others:
            colour = _homogeneous(feed[block].shown())
            best = _applied(maps[first], colour, block, feed.shape)
            for rival in others:
                score = _applied(maps[rival], colour, block, feed.shape)
                labels[block][score > best] = present[rival]
                np.maximum(best, score, out=best)

    workers.run(pick, blocks(*feed.shape))
    return labels


def matte(mask: np.ndarray, feed: Feed) -> np.ndarray:
    """A boolean mask -> uint8 opacity. Near the mask's edge, where colour tells its two sides
    apart, colour decides; where it does not, the edge is only softened."""
    scale = max(1, math.sqrt(mask.size) / MATTE_SIDE)
    size = [math.ceil(side / scale) for side in mask.shape[::-1]]
    opacity = mask * np.uint8(255)
    inside = cv2.resize(opacity, size, interpolation=cv2.INTER_AREA) / np.float32(255)
    colour = feed.for_segmenting(*inside.shape, smooth=True)
    doubted = (abs(_mean(inside, MATTE_BAND) - 0.5) < 0.499).astype(np.float32)
    fit = _ColourFit(colour, 1 - 0.9 * doubted, 2 * MATTE_BAND)
    reach = np.clip(2 * _mean(doubted, MATTE_BAND), 0, 1)
    maps, explained = fit(inside)
    for _ in range(MATTE_ROUNDS):  # gaps that the mask has filled spoil the first fit
        side = _dot(maps, _homogeneous(colour)) > 0.5
        sides = inside + (side - inside) * reach * np.clip(4 * explained - 1, 0, 1)
        maps, explained = fit(sides)
    trust = reach * np.clip(4 * explained - 2.2, 0, 1)
    opacity = softened(opacity, scale / 2)

    def follow(block: Block) -> None:
        if trust[_beneath(block, feed.shape, trust.shape)].max() > 0.01:
            by_colour = _applied(maps, _homogeneous(feed[block].shown()), block, feed.shape)
            change = 255 * np.clip(1.6 * by_colour - 0.3, 0, 1) - opacity[block]
            opacity[block] = np.rint(opacity[block] + change * _enlarged(trust, block, feed.shape))

    workers.run(follow, blocks(*feed.shape))
    return opacity


def softened(opacity: np.ndarray, radius: float) -> np.ndarray:
    """Two box filters, whose time does not depend on the radius."""
    box = (2 * math.ceil(radius) + 1,) * 2
    return cv2.blur(cv2.blur(opacity, box), box)


class _ColourFit:
    """Weighted least squares from colour to a plane, around each pixel of the reduced picture."""

    def __init__(self, colour: np.ndarray, weights: np.ndarray, radius: int) -> None:
        self.colour, self.radius, self.weights = colour, radius, weights[..., None]
        self.total = _mean(self.weights, radius)
        self.centre = self._mean(self.colour)
        squares, centres = (x[..., None] * x[..., None, :] for x in (self.colour, self.centre))
        covariance = self._mean(squares.reshape(*weights.shape, 9)).reshape(centres.shape) - centres
        self.inverse = np.linalg.inv(covariance + RIDGE * np.eye(3, dtype=np.float32))

    def __call__(self, plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(h, w, 4) factors of red, green, blue and 1, and the share of variance they explain."""
        mean = self._mean(plane := plane[..., None])
        covariance = self._mean(self.colour * plane) - self.centre * mean
        slopes = np.einsum("hwij,hwj->hwi", self.inverse, covariance)
        maps = np.dstack([slopes, mean[..., 0] - _dot(slopes, self.centre)])
        explained, variance = _dot(slopes, covariance), (mean - mean * mean)[..., 0]
        explained, variance = (_mean(x, self.radius // 2) for x in (explained, variance))
        return _mean(maps, self.radius // 2), explained / (variance + 1e-4)

    def _mean(self, x: np.ndarray) -> np.ndarray:
        return _mean(x * self.weights, self.radius) / self.total


def _mean(x: np.ndarray, radius: int) -> np.ndarray:
    return cv2.blur(x, (2 * radius + 1,) * 2).reshape(x.shape)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("hwc,hwc->hw", a, b)


def _homogeneous(shown: np.ndarray) -> np.ndarray:
    """Red, green, blue and 1."""
    return cv2.cvtColor(shown, cv2.COLOR_GRAY2RGBA if shown.shape[2] == 1 else cv2.COLOR_RGB2RGBA)


def _applied(maps: np.ndarray, colour: np.ndarray, block: Block, shape: tuple) -> np.ndarray:
    return cv2.transform(_enlarged(maps, block, shape) * colour, np.ones((1, 4), np.float32))


def _beneath(block: Block, shape: tuple, coarse: tuple) -> tuple[slice, ...]:
    """The part of a coarse map that `_enlarged` reads."""
    return tuple(
        slice(max(0, part.start * m // n - 1), part.stop * m // n + 2)
        for part, n, m in zip(block, shape, coarse, strict=True)
    )


def _enlarged(coarse: np.ndarray, block: Block, shape: tuple) -> np.ndarray:
    """A block of the map enlarged bilinearly to `shape`."""
    (rows, columns), (down, across) = block, np.divide(coarse.shape[:2], shape)
    top, left = (rows.start + 0.5) * down - 0.5, (columns.start + 0.5) * across - 0.5
    return cv2.warpAffine(
        coarse,
        np.array([[across, 0, left], [0, down, top]]),
        (columns.stop - columns.start, rows.stop - rows.start),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
