"""Measures tiled results against whole-picture ones, and draws the differences 20x amplified.

    python benchmarks/seams.py [seams.png]

The dehazers are `lite`'s network run as an ordinary one, which judges whatever it is shown, and
any checkpoints named after the picture.
"""

import sys
from dataclasses import replace

import cv2
import numpy as np
import torch
from common import decibels, header, picture, row

import restore_cli
from restore_cli.inference import tiling
from restore_cli.models.base import Network

WIDTH, HEIGHT, TILE = 1024, 768, 256


class Ordinary(Network):
    def __init__(self, inner: Network) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.inner(image)


def half_sky() -> np.ndarray:
    sky = np.linspace((70, 120, 200), (190, 210, 235), HEIGHT // 2)[:, None].repeat(WIDTH, 1)
    return np.vstack([sky, picture(WIDTH, HEIGHT // 2, sigma=0)])


def run(restorer: restore_cli.Restorer, pixels: np.ndarray, **options: object) -> np.ndarray:
    usual, restorer.options = restorer.options, replace(restorer.options, **options)
    result = restorer(pixels)
    restorer.options = usual
    return result


def averaged(restorer: restore_cli.Restorer, pixels: np.ndarray) -> np.ndarray:
    """Independent tiles with equal weights, as the authors' scripts do."""
    total, count = np.zeros(pixels.shape), np.zeros(pixels.shape)
    for box in tiling.plan(HEIGHT, WIDTH, Network, pixel_bytes=1, memory=1 << 40, tile=TILE).boxes:
        total[box] += run(restorer, pixels[box], tile=0)
        count[box] += 1
    return (total / count).round().astype(np.uint8)


def main(drawing: str | None = None, *checkpoints: str) -> None:
    noise = np.random.default_rng(0).normal(0, 25, (HEIGHT, WIDTH, 3))
    noisy = (half_sky() + noise).clip(0, 255).astype(np.uint8)
    hazy = (half_sky() * 0.5 + 110).astype(np.uint8)
    ordinary = restore_cli.load("dehaze")
    ordinary.engine = type(ordinary.engine)(
        Ordinary(ordinary.engine.network), torch.device("cpu"), "fp32", str
    )
    cases = [
        ("denoise `lite`", restore_cli.load("denoise"), noisy),
        ("dehaze `lite`", restore_cli.load("dehaze"), hazy),
        ("the same as an ordinary network", ordinary, hazy),
        *((path, restore_cli.load("dehaze", weights=path), hazy) for path in checkpoints),
    ]
    header("Model", "Tiles", "Agreement", "Largest brightness error in the sky, of 255")
    strips = []
    for label, restorer, pixels in cases:
        whole, panels = run(restorer, pixels, tile=0), []
        ways = {"averaged": averaged(restorer, pixels), "ours": run(restorer, pixels, tile=TILE)}
        for way, result in ways.items():
            difference = result.astype(np.float32) - whole
            step = np.abs(cv2.blur(difference.mean(2), (16, 16))[: HEIGHT // 2 - 32]).max()
            row(label, way, f"{min(99, decibels(result, whole)):.1f} dB", f"{step:.1f}")
            panels.append((128 + 20 * difference).clip(0, 255).astype(np.uint8))
        strips.append(np.hstack([whole, *panels]))
    if drawing:
        restore_cli.save(restore_cli.Picture(np.vstack(strips)), drawing)


if __name__ == "__main__":
    main(*sys.argv[1:])
