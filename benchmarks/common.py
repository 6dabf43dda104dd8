"""Pictures and printing that the benchmarks share."""

import cv2
import numpy as np
from skimage import data


def picture(width: int, height: int, sigma: float = 15) -> np.ndarray:
    """A noisy uint8 RGB photo of any size: one photograph, mirrored outwards."""
    base = data.astronaut()
    clean = np.pad(base, [(0, max(0, n - 512)) for n in (height, width)] + [(0, 0)], "symmetric")
    noise = np.empty((height, width, 3), np.int16)
    cv2.setRNGSeed(0)
    cv2.randn(noise.reshape(height, -1), 0, sigma)
    return cv2.add(clean[:height, :width], noise, dtype=cv2.CV_8U)


def decibels(a: np.ndarray, b: np.ndarray) -> float:
    return float(cv2.PSNR(np.ascontiguousarray(a), np.ascontiguousarray(b)))


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
