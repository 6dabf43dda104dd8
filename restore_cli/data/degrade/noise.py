"""Noise: white, shot, correlated, and a camera's, with or without JPEG on top."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade.common import (
    Pixels,
    blurred,
    from_linear,
    grey,
    jpeg,
    log_uniform,
    normal,
    quantize,
    to_linear,
)


def white(clean: Pixels, rng: Generator, channels: int = 3) -> Pixels:
    sigma = rng.uniform(1, 55) if rng.random() < 0.6 else rng.uniform(12, 35)
    return clean + normal(rng, (*clean.shape[:2], channels)) * np.float32(sigma / 255)


def papers(clean: Pixels, rng: Generator) -> Pixels:
    """Unclipped Gaussian noise, of the strengths that papers measure."""
    return clean + normal(rng, clean.shape) * np.float32(log_uniform(rng, 12, 52) / 255)


def shot(clean: Pixels, rng: Generator) -> Pixels:
    photons = log_uniform(rng, 15, 2000)
    return (rng.poisson(clean * photons) / photons).astype(np.float32)


def correlated(clean: Pixels, rng: Generator) -> Pixels:
    """Grain and colour blotches, each of its own size, as resizing and in-camera filters leave."""
    noisy, sigma = clean, log_uniform(rng, 2, 25) / 255
    for channels, widest, weight in ((1, 1.0, rng.uniform(0.3, 1)), (3, 2.0, rng.random() ** 2)):
        field = blurred(normal(rng, (*clean.shape[:2], channels)), rng.uniform(0.3, widest))
        noisy = noisy + field * np.float32(sigma * weight / field.std())
    return noisy


def camera(clean: Pixels, rng: Generator) -> Pixels:
    """Shot and read noise on a Bayer sensor, through white balance, demosaicking, a colour
    matrix, the tone curve and the camera's own chroma smoothing and sharpening."""
    light = to_linear(clean)
    gains = np.array([rng.uniform(1.4, 2.4), 1, rng.uniform(1.3, 2.2)], np.float32)
    per_photon = log_uniform(rng, 1e-4, 1.2e-2)
    read = per_photon**2 * log_uniform(rng, 0.5, 12)
    noise = normal(rng, clean.shape) * np.sqrt(light / gains * per_photon + read) * gains
    mosaic = noise[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = noise[::2, ::2, 0], noise[1::2, 1::2, 2]
    # Only the noise is demosaicked, so that the target stays exactly the clean picture.
    method = cv2.COLOR_BayerRGGB2RGB if rng.random() < 0.5 else cv2.COLOR_BayerRGGB2RGB_EA
    raw = np.clip((mosaic + 1) * 32768, 0, 65535).astype(np.uint16)
    noise = cv2.cvtColor(raw, method).astype(np.float32) / 32768 - 1
    luma = grey(noise)
    chroma = (noise - luma) * np.float32(rng.uniform(0.7, 1.6))
    if rng.random() < 0.5:
        chroma = blurred(chroma, rng.uniform(0.6, 2.5))
    luma = luma + (luma - blurred(luma, 1)) * np.float32(rng.uniform(0, 1))
    return from_linear(light + luma + chroma)


def damage(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """A (noisy, clean) pair. Some are grey, and some have no noise at all."""
    is_grey = rng.random() < 0.08
    if is_grey:
        clean = grey(clean)
    kind = rng.random()
    if kind < 0.05:
        clean = jpeg(clean, rng, lowest=20) if rng.random() < 0.2 else quantize(clean)
        return clean, clean
    if kind < 0.76:
        noisy = white(clean, rng, channels=1 if is_grey or rng.random() < 0.02 else 3)
        if rng.random() < 0.6:
            return noisy, clean  # unclipped, as papers measure it
        compressed = rng.random() < 0.2
    else:
        noisy = (shot if kind < 0.79 else correlated if kind < 0.86 else camera)(clean, rng)
        noisy = grey(noisy) if is_grey else noisy
        compressed = rng.random() < 0.5
    return (jpeg(noisy, rng) if compressed else quantize(noisy)), clean
