"""Haze by the scattering model, over a made-up depth that follows the picture's edges."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.degrade.common import Pixels, blurred, grey, log_uniform, quantize, smooth_field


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
    """A (hazy, clear) pair of a whole scene; one in eight is clear already."""
    if rng.random() < 0.5:  # few training photos are as pale as an overcast town
        clean = clean + (grey(clean) - clean) * np.float32(rng.uniform(0, 0.6))
    if rng.random() < 0.02:
        clean = np.broadcast_to(
            clean[:1, :1] * np.float32(rng.choice([0, 0.05, 1, 50])), clean.shape
        )
        clean = np.minimum(clean, 1)
        return clean, clean
    if rng.random() < 0.11:
        return clean, clean
    nearest = rng.uniform(0.05, 0.6)
    distance = nearest + (1 - nearest) * depth(clean, rng)
    if rng.random() < 0.2:  # drifting banks
        distance = distance * (0.6 + 0.8 * smooth_field(rng, clean.shape, 4))
    transmission = np.exp(-log_uniform(rng, 0.3, 2.6) * distance)[..., None]
    tint = rng.normal(0, 0.035, 3) + rng.normal(0, 0.04) * np.array([-1, 0, 1])
    airlight = np.minimum(rng.uniform(0.68, 1.02) * (1 + tint * (rng.random() < 0.4)), 1)
    return quantize(clean * transmission + airlight * (1 - transmission)), clean
