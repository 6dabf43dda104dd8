"""What each built-in model must gain on a small generated example."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import decibels, noisy, photo, pixels_of

import restore_cli

CLEAN = photo(160, 192)
EXAMPLES = Path(__file__).parent.parent / "examples"


def rainy():
    drops = np.random.default_rng(0).random(CLEAN.shape[:2]) < 0.004
    streaks = cv2.GaussianBlur(cv2.filter2D(drops * 150.0, -1, np.eye(15)), (0, 0), 0.6)
    return (CLEAN + streaks[..., None]).clip(0, 255).astype(np.uint8)


def hazy():
    transmission = np.linspace(0.45, 0.7, len(CLEAN))[:, None, None]
    return (CLEAN * transmission + 225 * (1 - transmission)).astype(np.uint8)


@pytest.mark.parametrize(
    ("task", "damaged", "gain"),
    [
        ("denoise", noisy(CLEAN), 7.3),
        ("deblur", noisy(cv2.blur(CLEAN, (9, 1)), 1), 2.4),
        ("derain", rainy(), 4.3),
        ("dehaze", hazy(), 12),
    ],
)
def test_gain_in_decibels(task, damaged, gain):
    restored = restore_cli.load(task, "lite")(damaged)
    assert decibels(restored, CLEAN) > decibels(damaged, CLEAN) + gain


def test_iou_of_the_drawn_streets_road_and_sky(encoder):
    pixels = pixels_of(EXAMPLES / "street.png")
    down, right = np.indices((300, 451)) + 0.5 - [[[175]], [[225.5]]]  # from the vanishing point
    red, blue = pixels[..., 0].astype(int), pixels[..., 2].astype(int)
    truth = {
        "road": 1.7 * abs(right) < 3.6 * down,
        "sky": (down < 0) & (blue > 200) & (blue > red + 10),
    }
    result = restore_cli.load("segment", "lite-street")(pixels)
    for name, true in truth.items():
        found = result.mask(name)
        assert (found & true).sum() / (found | true).sum() > 0.9, name


def test_the_open_denoiser_gains_too():
    clean = photo(128, 128)
    damaged = noisy(clean)
    restored = restore_cli.load("denoise", "lite-open")(damaged)
    assert decibels(restored, clean) > decibels(damaged, clean) + 6
