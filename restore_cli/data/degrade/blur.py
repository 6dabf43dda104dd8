"""Camera shake and missed focus, in linear light and varying over the picture."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade.common import (
    Pixels,
    blurred,
    from_linear,
    jpeg,
    log_uniform,
    normal,
    quantize,
    smooth_field,
    to_linear,
)

MARGIN = 30
PATH_POINTS = 128


def shake_path(rng: Generator) -> np.ndarray:
    """A curved path of uneven speed, as complex numbers centred on zero."""
    wander = np.cumsum(rng.normal(size=(2, PATH_POINTS)), axis=1) / np.sqrt(PATH_POINTS)
    bend = rng.random() ** 3 * 2.5
    heading = rng.uniform(0, 2 * np.pi) + bend * (wander[0] + np.linspace(0, 1, PATH_POINTS))
    speed = np.exp(wander[1] * rng.random() ** 2 * 0.7)
    length = rng.uniform(3**0.3, 54**0.3) ** (1 / 0.3)
    path = np.cumsum(speed * np.exp(1j * heading)) / speed.sum() * length
    return np.asarray(path - path.mean())


def path_kernel(path: np.ndarray) -> Pixels:
    """Each point of the path, spread bilinearly."""
    grid = np.arange(-MARGIN, MARGIN + 1)
    rows, columns = (
        np.maximum(1 - abs(axis[:, None] - grid), 0) for axis in (path.imag, path.real)
    )
    kernel = rows.T @ columns
    return np.asarray(kernel / kernel.sum(), np.float32)


def disc_kernel(radius: float, softness: float) -> Pixels:
    y, x = np.mgrid[-MARGIN : MARGIN + 1, -MARGIN : MARGIN + 1]
    kernel = blurred(np.clip(radius + 0.5 - np.hypot(y, x), 0, 1).astype(np.float32), softness)
    return np.asarray(kernel / kernel.sum(), np.float32)


def damage(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """A (blurred, sharp) pair, smaller by `MARGIN` on each side; some are sharp already."""
    inner = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    kind = rng.random()
    if kind < 0.06:
        sharp = jpeg(clean[inner], rng, lowest=20) if rng.random() < 0.2 else quantize(clean[inner])
        return sharp, sharp
    if rng.random() < 0.4:  # real lenses and video frames are never as crisp as a reduced photo
        clean = blurred(clean, rng.uniform(0.3, 0.8))
    if kind < 0.88:
        path = shake_path(rng)
        elsewhere = path * rng.uniform(0.75, 1.1) * np.exp(1j * rng.normal(0, 0.1))
        kernels = [path_kernel(path), path_kernel(elsewhere)]
    else:
        radius, softness = log_uniform(rng, 1, 6), rng.uniform(0.3, 1.2)
        kernels = [disc_kernel(radius * scale, softness) for scale in (1, rng.uniform(0.5, 1.2))]
    is_linear = rng.random() < 0.7  # the rest is blurred after the tone curve, as video frames are
    light = to_linear(clean) if is_linear else clean
    if is_linear and rng.random() < 0.3:  # clipped highlights were brighter, and leave trails
        light = light * (1 + np.maximum(light - 0.9, 0) * np.float32(rng.uniform(0, 20)))
    here, there = (cv2.filter2D(light, -1, kernel)[inner] for kernel in kernels)
    blend = smooth_field(rng, here.shape, 2)[..., None] * np.float32(rng.random() < 0.6)
    soft = np.asarray(here + (there - here) * blend, np.float32)
    soft = from_linear(soft) if is_linear else soft
    soft = soft + normal(rng, soft.shape) * np.float32(log_uniform(rng, 0.1, 4) / 255)
    return (jpeg(soft, rng, lowest=70) if rng.random() < 0.3 else quantize(soft)), clean[inner]
