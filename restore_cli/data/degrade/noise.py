"""Noise of every kind that the denoiser learns, and the clean pictures that it must leave alone."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade import sensor
from restore_cli.data.degrade.common import (
    Pixels,
    blurred,
    grey,
    jpeg,
    log_uniform,
    normal,
    quantize,
    smooth_field,
)

LEVEL = np.float32(1 / 255)
GOOD_JPEG = 85  # from this quality up, a JPEG of a clean picture counts as clean


def _field(rng: Generator, like: Pixels, channels: int, size: float) -> Pixels:
    """Gaussian noise of unit deviation, blurred by `size` pixels."""
    field = blurred(normal(rng, (*like.shape[:2], channels)), size)
    return field / np.sqrt(np.square(field).mean())


def papers(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """Unclipped Gaussian noise, in colour or grey, of the strengths that papers measure."""
    clean, channels = (grey(clean), 1) if rng.random() < 0.2 else (clean, 3)
    sigma = log_uniform(rng, 12, 55) * LEVEL
    return clean + normal(rng, (*clean.shape[:2], channels)) * sigma, clean


def white(clean: Pixels, rng: Generator) -> Pixels:
    if rng.random() < 0.2:
        photons = log_uniform(rng, 15, 2000)
        return (rng.poisson(clean * photons) / photons).astype(np.float32)
    shape = (*clean.shape[:2], 1 if rng.random() < 0.15 else 3)
    return clean + normal(rng, shape) * (log_uniform(rng, 2, 60) * LEVEL)


def grain(clean: Pixels, rng: Generator) -> Pixels:
    """Film grain, fine or coarse, grey or coloured, and often strongest in the midtones."""
    size = log_uniform(rng, 0.4, 1.8)
    field = _field(rng, clean, 1, size)
    if rng.random() < 0.4:
        field = field * 0.7 + _field(rng, clean, 3, size * rng.uniform(1, 2)) * rng.uniform(0.2, 1)
    if rng.random() < 0.3:
        field = field + _field(rng, clean, 1, 0.3) * rng.uniform(0.2, 0.7)
    if rng.random() < 0.4:
        field = field * (0.3 + 1.6 * np.sqrt(clean * (1 - clean)))
    return clean + field * (log_uniform(rng, 3, 26) * LEVEL)


def blotches(clean: Pixels, rng: Generator) -> Pixels:
    """Patches of false colour, over a little fine noise."""
    field = _field(rng, clean, 3, log_uniform(rng, 1.5, 6))
    field -= (grey(field) if rng.random() < 0.5 else field.mean(2, keepdims=True)) * min(
        1, rng.uniform(0.6, 1.6)
    )
    fine = _field(rng, clean, int(rng.choice([1, 3])), rng.uniform(0.2, 0.8))
    return clean + field * (log_uniform(rng, 3, 14) * LEVEL) + fine * (rng.uniform(0, 6) * LEVEL)


def banding(clean: Pixels, rng: Generator) -> Pixels:
    """An offset for each row or column, over fine noise."""
    shape = (len(clean), 1, 1 if rng.random() < 0.7 else 3)
    bands = blurred(normal(rng, shape), log_uniform(rng, 0.15, 1.2))
    bands *= log_uniform(rng, 1.5, 10) * LEVEL / bands.std()
    bands = bands if rng.random() < 0.65 else bands.swapaxes(0, 1)
    if rng.random() < 0.3:
        return sensor.raw(clean, rng, log_uniform(rng, 1e-4, 3e-3)) + bands
    return clean + bands + normal(rng, clean.shape) * (log_uniform(rng, 1, 12) * LEVEL)


def hot_pixels(clean: Pixels, rng: Generator) -> Pixels:
    """Stuck sites of the sensor, or single pixels: bright in one channel or all, or dead."""
    share = log_uniform(rng, 4e-4, 5e-3)
    if rng.random() < 0.25:
        return sensor.raw(clean, rng, log_uniform(rng, 3e-5, 3e-3), hot=share)
    noisy = clean + normal(rng, clean.shape) * (log_uniform(rng, 0.5, 12) * LEVEL)
    for row, column in np.argwhere(rng.random(clean.shape[:2]) < share):
        channel = rng.integers(3) if rng.random() < 0.7 else slice(None)
        noisy[row, column, channel] += rng.uniform(0.25, 1.2) * (1 if rng.random() < 0.92 else -1)
    return noisy


def resized(clean: Pixels, rng: Generator) -> Pixels:
    """The noise of a picture that was enlarged or reduced afterwards."""
    side, method = len(clean), int(rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    other = round(side * log_uniform(rng, 0.4, 1.6))
    original = cv2.resize(clean, (other, other)).astype(np.float32)
    noisy = (sensor.raw if rng.random() < 0.6 else white)(original, rng).clip(0, 1)
    noisy = jpeg(noisy, rng, 60) if rng.random() < 0.3 else noisy
    method = cv2.INTER_AREA if other > side else method
    return clean + cv2.resize(noisy - original, (side, side), interpolation=method).astype("f4")


def _softened(clean: Pixels, rng: Generator) -> Pixels:
    """At full size, a camera's picture is softer than a reduced one."""
    return blurred(clean, log_uniform(rng, 0.5, 2.2)).clip(0, 1)


def _dimmed(clean: Pixels, rng: Generator) -> Pixels:
    return clean * rng.uniform(0.8, 1, 3).astype(np.float32) * log_uniform(rng, 0.15, 1)


def _starry(clean: Pixels, rng: Generator) -> Pixels:
    """A night sky. Unlike a hot pixel, a star is spread by the lens and is nearly white."""
    points = np.zeros_like(clean)
    places = rng.random(clean.shape[:2]) < log_uniform(rng, 1e-3, 1.2e-2)
    peaks = log_uniform(rng, 0.1, 1.2) * rng.uniform(0.04, 0.5) ** rng.random((places.sum(), 1))
    points[places] = peaks * rng.uniform(0.8, 1, (len(peaks), 3))
    spread = log_uniform(rng, 0.55, 1.5)
    shift = np.hstack([np.eye(2), rng.uniform(-0.5, 0.5, (2, 1))])
    stars = cv2.warpAffine(blurred(points, spread), shift, clean.shape[1::-1])
    sky = blurred(clean, 3) * rng.uniform(0, 0.2) + rng.uniform(0.5, 1, 3) * rng.uniform(0, 0.25)
    return (sky + stars * 2 * np.pi * spread**2).clip(0, 1).astype(np.float32)


def _uneven(noisy: Pixels, clean: Pixels, rng: Generator) -> Pixels:
    return clean + (noisy - clean) * (0.4 + smooth_field(rng, clean.shape, 2))[..., None]


# Each kind's share, and how often its picture is soft, is dark, and is then saved as a JPEG.
KINDS: dict[Callable[[Pixels, Generator], Pixels], tuple[float, float, float, float]] = {
    sensor.raw: (0.27, 0.75, 0.6, 0.12),
    sensor.processed: (0.16, 0.7, 0.35, 0.8),
    grain: (0.15, 0.5, 0.1, 0.35),
    white: (0.16, 0.15, 0.15, 0.3),
    resized: (0.08, 0.5, 0.15, 0.4),
    blotches: (0.07, 0.4, 0.3, 0.3),
    banding: (0.05, 0.4, 0.4, 0.15),
    hot_pixels: (0.06, 0.4, 0.5, 0.15),
}
UNDAMAGED, JPEG_ALONE = 0.11, 0.13


def noisy_pair(
    kind: Callable[[Pixels, Generator], Pixels], clean: Pixels, rng: Generator
) -> tuple[Pixels, Pixels]:
    soft, dark, compressed = rng.random(3) < KINDS[kind][1:]
    clean = _softened(clean, rng) if soft else clean
    clean = _dimmed(clean, rng) if dark else clean
    if rng.random() < (0.35 if kind in (white, hot_pixels) else 0.07):
        clean = _starry(clean, rng)
    monochrome = kind is not blotches and rng.random() < (0.4 if kind is grain else 0.07)
    if monochrome:
        clean = grey(clean)
    noisy = kind(clean, rng)
    noisy = _uneven(noisy, clean, rng) if rng.random() < 0.05 else noisy
    if monochrome:
        sepia = rng.uniform((1, 0.8, 0.6), (1, 1, 0.95))
        tone = (sepia if rng.random() < 0.35 else np.ones(3)).astype(np.float32)
        noisy, clean = grey(noisy) * tone, clean * tone
    lowest = 30 if rng.random() < 0.25 else 70
    return (jpeg(noisy, rng, lowest, shift=True) if compressed else quantize(noisy)), clean


def damage(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """A (noisy, clean) pair."""
    choice = rng.random()
    if choice >= UNDAMAGED + JPEG_ALONE:
        kind = rng.choice(len(KINDS), p=[shares[0] for shares in KINDS.values()])
        return noisy_pair(list(KINDS)[kind], clean, rng)
    clean = grey(clean) if rng.random() < 0.08 else clean
    if choice >= UNDAMAGED:
        quality = round(log_uniform(rng, 10, 70))
        return jpeg(clean, rng, quality, quality, shift=True), clean
    clean = _starry(clean, rng) if rng.random() < 0.03 else clean
    clean = jpeg(clean, rng, GOOD_JPEG, shift=True) if rng.random() < 0.45 else quantize(clean)
    return clean, clean
