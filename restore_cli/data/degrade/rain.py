"""Rain, from drizzle to dense crossing streaks, near and far."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade.common import Pixels, jpeg, log_uniform, normal, quantize


def streak(rng: Generator, length: float, width: float, angle: float) -> Pixels:
    """One drop's trace, peaking at 1. A falling drop wobbles, so its brightness flickers."""
    reach = int(length / 2 + 3 * width) + 1
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1].astype(np.float32)
    along = (y * np.cos(angle) + x * np.sin(angle)) / (length / 2)
    across = (x * np.cos(angle) - y * np.sin(angle)) / width
    flicker = 1 + rng.uniform(0, 0.6) * np.sin(along * rng.uniform(1, 9) + rng.uniform(0, 7))
    ends = np.clip((1 - np.abs(along)) / rng.uniform(0.1, 1), 0, 1)
    trace = np.exp(-(across**2) / 2) * ends * flicker
    return np.asarray(trace / trace.max(), np.float32)


def shower(rng: Generator, side: int, angle: float) -> Pixels:
    """The (side, side) brightness of streaks that fall at one distance and in one direction."""
    if rng.random() < 0.75:  # single drops
        coverage, brightness = log_uniform(rng, 0.015, 0.35), rng.uniform(0.15, 0.9)
    else:  # a veil of faint ones
        coverage, brightness = log_uniform(rng, 0.3, 2), log_uniform(rng, 0.04, 0.3)
    width = log_uniform(rng, 0.35, 1.2) if rng.random() < 0.85 else rng.uniform(1.2, 2.8)
    length, kinds = log_uniform(rng, 12, 70), 3
    layer = np.zeros((side, side), np.float32)
    for _ in range(kinds):
        sizes = np.array([length, width]) * rng.uniform(0.7, 1.35, 2)
        trace = streak(rng, sizes[0], sizes[1], angle + rng.normal(0, 0.025))
        reach = len(trace) // 2
        drops = np.zeros((side + 2 * reach,) * 2, np.float32)
        count = rng.poisson(coverage / kinds * drops.size / (2.5 * sizes.prod()))
        drops.flat[rng.integers(drops.size, size=count)] = rng.uniform(0.15, 1, count)
        layer += cv2.filter2D(drops, -1, trace)[reach:-reach, reach:-reach]
    return layer * np.float32(brightness)


def damage(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """A (rainy, clean) pair; one in ten is dry. Sensor noise is in both, to be left alone."""
    if rng.random() < 0.08:
        clean = np.clip(clean + normal(rng, clean.shape) * np.float32(rng.uniform(0, 0.03)), 0, 1)
    if rng.random() < 0.1:
        clean = jpeg(clean, rng, lowest=20) if rng.random() < 0.2 else quantize(clean)
        return clean, clean
    wind, crossing = rng.normal(0, 0.33), rng.random() < 0.15
    layers = 1 + rng.binomial(3, 0.5 if crossing else 0.12)
    angles = wind + rng.normal(0, 0.4 if crossing else 0.04, layers)
    rain = np.sum([shower(rng, len(clean), angle) for angle in angles], axis=0)[..., None]
    if rng.random() < 0.15:
        rain = rain * rng.uniform(0.85, 1.1, 3).astype(np.float32)
    rainy = clean + (rain if rng.random() < 0.65 else np.minimum(rain, 1) * (1 - clean))
    return (jpeg(rainy, rng, lowest=65) if rng.random() < 0.15 else quantize(rainy)), clean
