"""PSNR and SSIM of float (H, W, C) arrays with white at 1, and IoU of class indices."""

import math
from functools import partial
from itertools import product

import cv2
import numpy as np

from restore_cli.errors import ImageError
from restore_cli.evaluation.protocols import Ssim
from restore_cli.masks.classes import IGNORED

IDENTICAL_DB = 100.0
"""The highest PSNR reported, so that a mean over identical pictures is still a number."""
C1, C2 = 0.01**2, 0.03**2
QUARTERS = (0.0, -0.25, 0.25, -0.5, 0.5)
GAUSSIAN = cv2.getGaussianKernel(11, 1.5, cv2.CV_32F)
UNIFORM = np.full((7, 1), 1 / 7, np.float32)


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    error = cv2.norm(image, reference, cv2.NORM_L2SQR) / image.size
    return min(IDENTICAL_DB, -10 * math.log10(error)) if error else IDENTICAL_DB


def ssim(
    image: np.ndarray, reference: np.ndarray, variant: Ssim = "gaussian", *, data_range: float = 1
) -> float:
    """`gaussian`: 11x11, sigma 1.5, per channel, where the window fits (Wang et al.).
    `uniform`: 7x7 with sample variances, scikit-image's default.
    `matlab`: the Gaussian also runs across the channels, over edges repeated outwards.
    """
    kernel = UNIFORM if variant == "uniform" else GAUSSIAN
    edge = 0 if variant == "matlab" else len(kernel) // 2
    if min(image.shape[:2]) <= 2 * edge:
        raise ImageError(f"is smaller than SSIM's window of {len(kernel)} pixels")
    mean = partial(_window_mean, kernel=kernel, across_channels=variant == "matlab")
    # In terms of the sum and the difference it takes four filters, not five, and centring keeps
    # float32 from cancelling.
    total, gap = image + reference - 1, image - reference
    total_mean, gap_mean = mean(total), mean(gap)
    gap_square = gap_mean * gap_mean
    total_variance = mean(total * total) - total_mean * total_mean
    gap_variance = mean(gap * gap) - gap_square
    brightness = (total_mean + 1) ** 2 + 2 * C1 * data_range**2
    total_variance += 2 * C2 * data_range**2 * (48 / 49 if variant == "uniform" else 1)
    scores = (brightness - gap_square) * (total_variance - gap_variance)
    scores /= (brightness + gap_square) * (total_variance + gap_variance)
    return float(scores[edge : -edge or None, edge : -edge or None].mean(dtype=np.float64))


def aligned(image: np.ndarray, reference: np.ndarray, *, reach: int) -> tuple[np.ndarray, ...]:
    """`reference` less a frame of `reach` pixels, and the part of `image` that is nearest to it.

    A blind deblurrer cannot know where its kernel's centre is, so its result may be shifted. The
    best whole shift is refined bilinearly in quarters of a pixel.
    """
    if min(image.shape[:2]) <= 2 * reach:
        raise ImageError(f"is too small to be aligned by up to {reach} pixels")
    inner = reference[reach:-reach, reach:-reach].copy()
    errors = cv2.matchTemplate(image - 0.5, inner - 0.5, cv2.TM_SQDIFF)
    left, top = cv2.minMaxLoc(errors)[2]
    shifts = (np.array([[1, 0, left + x], [0, 1, top + y]]) for x, y in product(QUARTERS, repeat=2))
    flags, edges = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
    parts = (cv2.warpAffine(image, x, inner.shape[1::-1], None, flags, edges) for x in shifts)
    return max((x.reshape(inner.shape) for x in parts), key=lambda x: psnr(x, inner)), inner


def luma(image: np.ndarray, *, rounded: bool) -> np.ndarray:
    """Y of MATLAB's `rgb2ycbcr` (BT.601, 16 to 235). A grey picture is its own luma."""
    if image.shape[2] == 1:
        return image
    y = image @ np.array([[65.481], [128.553], [24.966]]) + 16
    return ((np.floor(y + 0.5) if rounded else y) / 255).astype(np.float32)


def _window_mean(x: np.ndarray, kernel: np.ndarray, across_channels: bool) -> np.ndarray:
    x = cv2.sepFilter2D(x, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
    if across_channels and x.ndim == 3:
        channels = np.eye(x.shape[2], dtype=np.float32)
        x = cv2.transform(x, cv2.filter2D(channels, -1, kernel, borderType=cv2.BORDER_REPLICATE))
    return x


def confusion(predicted: np.ndarray, truth: np.ndarray, *, count: int) -> np.ndarray:
    """(count, count + 1) pixel counts, a row for each true class. Ignored pixels are left out, and
    the last column holds the predictions that are none of the classes."""
    known = truth != IGNORED
    cells = truth[known].astype(np.int32) * (count + 1) + np.minimum(predicted[known], count)
    return np.bincount(cells, minlength=count * (count + 1)).reshape(count, count + 1)


def class_iou(counts: np.ndarray) -> list[float | None]:
    """In percent; None for a class that is neither there nor predicted."""
    right = counts.diagonal()
    unions = counts.sum(1) + counts.sum(0)[:-1] - right
    return [float(100 * a / b) if b else None for a, b in zip(right, unions, strict=True)]


def mean_iou(counts: np.ndarray) -> float:
    return float(np.mean([iou for iou in class_iou(counts) if iou is not None] or 0))


def pixel_accuracy(counts: np.ndarray) -> float:
    return float(100 * counts.trace() / max(1, counts.sum()))
