import cv2
import numpy as np
import pytest
from conftest import decibels, photo
from numpy.random import default_rng

from restore_cli.data.degrade import SYNTHESES, noise, sensor

FLAT = np.full((64, 64, 3), 0.4, np.float32)


@pytest.mark.parametrize("task", SYNTHESES)
def test_damage_is_seeded_broad_and_sometimes_absent(task):
    clean = photo(104, 104) / np.float32(255)
    pairs = [SYNTHESES[task].damage(clean, np.random.default_rng(seed)) for seed in range(80)]
    assert np.array_equal(pairs[0][0], SYNTHESES[task].damage(clean, np.random.default_rng(0))[0])
    assert all(a.shape == b.shape and a.dtype == b.dtype == np.float32 for a, b in pairs)
    levels = sorted(decibels(a, b, 1) for a, b in pairs)
    assert levels[0] < 22 < 100 < levels[-1]


def errors(kind, clean=FLAT):
    return np.stack([kind(clean, default_rng(seed)) - clean for seed in range(20)])


def likeness_of_neighbours(error):
    return (error[:, :, 1:] * error[:, :, :-1]).sum() / np.square(error).sum()


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [(noise.white, -0.05, 0.05), (sensor.raw, 0.3, 0.65), (noise.blotches, 0.7, 1)],
)
def test_each_noise_has_its_own_size(kind, low, high):
    assert low < likeness_of_neighbours(errors(kind)) < high


def test_a_sensor_that_clips_at_black_lifts_the_shadows():
    assert errors(sensor.raw, FLAT * 0).mean() > 5 / 255


def test_banding_runs_along_rows_or_columns():
    error = errors(noise.banding)
    lines = np.maximum(error.mean(1).std((1, 2)), error.mean(2).std((1, 2)))
    assert (lines > 1.4 / 255).all()


def test_stars_are_wider_than_hot_pixels():
    def surroundings(picture):
        """Of the brightest point, as a share of its height."""
        plane = (picture - np.median(picture, (0, 1))).max(2)[1:-1, 1:-1]
        ring = cv2.blur(plane, (3, 3)) * 9 - plane
        return ring.flat[plane.argmax()] / plane.max()

    stars = [surroundings(noise._starry(FLAT, default_rng(seed))) for seed in range(20)]
    assert min(stars) > 1 > np.median(list(map(surroundings, errors(noise.hot_pixels))))
