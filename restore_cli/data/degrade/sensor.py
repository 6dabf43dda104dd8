"""The noise of a Bayer sensor, as raw converters, phones and cameras pass it on."""

import cv2
import numpy as np
from numpy.random import Generator

from restore_cli.data.degrade.common import Pixels, blurred, grey, log_uniform, normal


def _symmetric(quarter: list[list[float]]) -> Pixels:
    return np.pad(np.array(quarter, np.float32) / 8, (0, 2), "reflect")


# Malvar, He and Cutler's filters: green at red, red at blue, and red at the green beside it.
GREEN = _symmetric([[0, 0, -1], [0, 0, 2], [-1, 2, 4]])
OPPOSITE = _symmetric([[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]])
BESIDE = _symmetric([[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]])


def _demosaic(mosaic: Pixels, rng: Generator) -> Pixels:
    """An RGGB mosaic of values in [-1, 1], by one of three common methods."""
    if rng.random() < 0.3:
        method = cv2.COLOR_BayerRGGB2RGB if rng.random() < 0.5 else cv2.COLOR_BayerRGGB2RGB_EA
        raw = np.clip((mosaic + 1) * 32768, 0, 65535).astype(np.uint16)
        return (cv2.cvtColor(raw, method) / 32768 - 1).astype(np.float32)
    green, opposite, beside, above = (
        cv2.filter2D(mosaic, -1, kernel) for kernel in (GREEN, OPPOSITE, BESIDE, BESIDE.T)
    )
    sites = {
        (0, 0): (mosaic, green, opposite),
        (0, 1): (beside, mosaic, above),
        (1, 0): (above, mosaic, beside),
        (1, 1): (opposite, green, mosaic),
    }
    picture = np.empty((*mosaic.shape, 3), np.float32)
    for (row, column), planes in sites.items():
        for channel, plane in enumerate(planes):
            picture[row::2, column::2, channel] = plane[row::2, column::2]
    return picture


def _colour_matrix(rng: Generator) -> Pixels:
    """From the sensor's white-balanced colours to sRGB. It amplifies colour noise."""
    leaks = np.array([[0, 0.6, 0.08], [0.22, 0, 0.25], [0.04, 0.6, 0]])
    leaks = leaks * rng.uniform(0.1, 1.1) * rng.uniform(0.6, 1.4, (3, 3))
    return (np.diag(1 + leaks.sum(1)) - leaks).astype(np.float32)


def raw(clean: Pixels, rng: Generator, shot: float | None = None, hot: float = 0) -> Pixels:
    """Shot and read noise, clipped on the sensor and developed with no smoothing.

    `shot` is the variance at full exposure, and `hot` the share of sites that are stuck bright.
    """
    gamma, matrix = np.float32(rng.uniform(1.8, 2.4)), _colour_matrix(rng)
    gains = np.array([rng.uniform(1.2, 2.4), 1, rng.uniform(1.3, 2.8)], np.float32)
    light = clean**gamma
    sensed = cv2.transform(light, np.linalg.inv(matrix))
    phase = rng.integers(2, size=2)
    rows, columns = np.arange(len(clean))[:, None], np.arange(clean.shape[1])
    site = (rows + phase[0]) % 2 + (columns + phase[1]) % 2
    signal, gain = np.take_along_axis(sensed, site[..., None], 2)[..., 0], gains[site]
    shot = shot or log_uniform(rng, 1e-4, 2e-2)
    read = shot**2 * log_uniform(rng, 0.3, 10) + log_uniform(rng, 1e-7, 4e-6)
    noise = normal(rng, signal.shape) * np.sqrt(
        np.maximum(signal, 0) * gain * shot + read * gain**2
    )
    if hot:
        noise += (rng.random(signal.shape) < hot) * rng.uniform(0.1, 1, signal.shape)
    floor = 0 if rng.random() < 0.8 else -1
    noise = np.clip(signal + noise, floor, 1 if rng.random() < 0.5 else gain) - signal
    # Only the noise is demosaicked, so that the target stays exactly the clean picture.
    noise = np.pad(noise.astype(np.float32), [(n, 0) for n in phase], "reflect")
    noise = _demosaic(noise, rng)[phase[0] :, phase[1] :]
    return np.clip(light + cv2.transform(noise, matrix), 0, 1) ** (1 / gamma)


def processed(clean: Pixels, rng: Generator) -> Pixels:
    """What is left of that noise after a camera's own smoothing and sharpening."""
    noise = raw(clean, rng, log_uniform(rng, 1e-4, 8e-3)) - clean
    luma = grey(noise)
    chroma = blurred(noise - luma, log_uniform(rng, 0.7, 4)) * np.float32(rng.uniform(0.4, 1.6))
    if rng.random() < 0.6:
        luma = blurred(luma, rng.uniform(0.4, 1.2))
    luma = luma + (luma - blurred(luma, rng.uniform(0.8, 2))) * np.float32(rng.uniform(0, 1.2))
    return clean + luma * np.float32(rng.uniform(0.5, 1)) + chroma
