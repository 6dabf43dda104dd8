"""Haze by the scattering model, over a made-up depth that follows the picture's edges."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade.common import Pixels, blurred, grey, quantize, smooth_field

BLUER = np.array([-1, 0, 1])


def depth(clean: Pixels, rng: Generator) -> Pixels:
    """(H, W) in [0, 1]: farther towards the horizon and where the picture looks like sky."""
    side = len(clean)
    height = np.linspace(1, 0, side, dtype=np.float32)[:, None]
    ground = np.minimum(height / rng.uniform(0.4, 1), 1) ** rng.uniform(0.8, 2.5)
    luma = grey(clean)[..., 0]
    texture = blurred(np.abs(luma - blurred(luma, 1)), side / 64)
    sky = (
        np.clip(clean[..., 2] * 2.5 - 0.9, 0, 1) * np.exp(-texture * 70) * np.minimum(2 * height, 1)
    )
    objects = smooth_field(rng, clean.shape, int(rng.integers(2, 7)))
    weights = rng.dirichlet((2.5, 2, 1.2))
    rough = np.asarray(weights[0] * ground + weights[1] * sky + weights[2] * objects, np.float32)
    # A guided filter moves the steps of the rough map onto the picture's edges.
    box = (int(side * rng.uniform(0.05, 0.2)) | 1,) * 2
    mean_luma, mean_rough = cv2.blur(luma, box), cv2.blur(rough, box)
    variance = cv2.blur(luma * luma, box) - mean_luma**2
    slope = (cv2.blur(luma * rough, box) - mean_luma * mean_rough) / (variance + 2e-3)
    fitted = cv2.blur(slope, box) * luma + cv2.blur(mean_rough - slope * mean_luma, box)
    return np.asarray(np.clip(fitted / max(fitted.max(), 1e-3), 0, 1), np.float32)


def damage(clean: Pixels, rng: Generator) -> tuple[Pixels, Pixels]:
    """A (hazy, clear) pair of a whole scene; one in twelve is clear already."""
    if rng.random() < 0.4:  # few training photos are as pale as an overcast town
        clean = clean + (grey(clean) - clean) * np.float32(rng.uniform(0, 0.6))
    if rng.random() < 0.02:
        clean = np.broadcast_to(
            clean[:1, :1] * np.float32(rng.choice([0, 0.05, 1, 50])), clean.shape
        )
        clean = np.minimum(clean, 1)
        return clean, clean
    if rng.random() < 0.06:
        return clean, clean
    nearest, size = rng.uniform(0.05, 0.7), clean.shape[1::-1]
    small = cv2.resize(clean, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    distance = nearest + (1 - nearest) * cv2.resize(depth(np.asarray(small), rng), size)
    if rng.random() < 0.2:  # drifting banks
        distance = distance * (0.6 + 0.8 * smooth_field(rng, clean.shape, 4))
    density = np.full(3, rng.uniform(0.3**0.5, 2.4**0.5) ** 2)
    airlight = np.full(3, rng.uniform(0.7, 1.02))
    if rng.random() < 0.45:
        airlight *= 1 + rng.normal(0, 0.015, 3) + rng.normal(0.03, 0.07) * BLUER
        density *= 1 + max(0, rng.normal(0, 0.15)) * BLUER  # fine haze scatters more blue
    transmission = np.exp(-density.astype(np.float32) * distance[..., None])
    airlight = np.minimum(airlight, 1).astype(np.float32)
    return quantize(clean * transmission + airlight * (1 - transmission)), clean
