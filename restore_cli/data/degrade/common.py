"""Steps that several kinds of damage share. Pictures are float32 RGB (H, W, 3) in [0, 1]."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Pixels = NDArray[np.float32]
GAMMA = 2.2


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def normal(rng: Generator, shape: tuple[int, ...]) -> Pixels:
    return rng.standard_normal(shape, dtype=np.float32)


def to_linear(picture: Pixels) -> Pixels:
    return np.maximum(picture, 0) ** np.float32(GAMMA)


def from_linear(light: Pixels) -> Pixels:
    return np.clip(light, 0, 1) ** np.float32(1 / GAMMA)


def to_bytes(picture: Pixels) -> NDArray[np.uint8]:
    return (np.clip(picture, 0, 1) * 255 + 0.5).astype(np.uint8)


def from_bytes(picture: np.ndarray) -> Pixels:
    return picture.astype(np.float32) / np.float32(255)


def quantize(picture: Pixels) -> Pixels:
    return from_bytes(to_bytes(picture))


def grey(picture: Pixels) -> Pixels:
    return np.repeat(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None], 3, axis=2)


def blurred(picture: Pixels, sigma: float) -> Pixels:
    return np.asarray(cv2.GaussianBlur(picture, (0, 0), sigma), np.float32).reshape(picture.shape)


def jpeg(
    picture: Pixels, rng: Generator, lowest: int = 50, highest: int = 97, *, shift: bool = False
) -> Pixels:
    """A round trip through JPEG, with or without chroma subsampling.

    With `shift` the blocks sometimes start elsewhere, as in a picture that was cropped since.
    """
    if shift and rng.random() < 0.2:
        top, left = rng.integers(16, size=2)
        padded = np.pad(picture, ((top, 0), (left, 0), (0, 0)), "reflect")
        return jpeg(padded, rng, lowest, highest)[top:, left:]
    sampling = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    options = [
        *(cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(lowest, highest + 1))),
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling[int(rng.random() < 0.4)]),
    ]
    encoded = cv2.imencode(".jpg", to_bytes(picture)[..., ::-1], options)[1]
    return from_bytes(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)))


def smooth_field(rng: Generator, shape: tuple[int, ...], knots: int) -> Pixels:
    """A slowly varying (H, W) map in [0, 1]."""
    coarse = rng.random((knots, knots), dtype=np.float32)
    field = cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
    return np.clip(field, 0, 1).astype(np.float32)


def drawing(rng: Generator, side: int) -> Pixels:
    """Flat colour, often black or white, with a few lines and letters: what photos never teach."""

    def colour() -> list[int]:
        plain = [int(rng.choice([0, 3, 255]))] * 3
        return plain if rng.random() < 0.6 else rng.integers(0, 256, 3).tolist()

    canvas = np.full((side, side, 3), colour(), np.uint8)
    for _ in range(rng.integers(0, 8)):
        start, end = rng.integers(0, side, (2, 2)).tolist()
        style = (colour(), int(rng.integers(1, 4)), int(rng.choice([cv2.LINE_8, cv2.LINE_AA])))
        shape = rng.integers(3)
        if shape == 0:
            cv2.line(canvas, start, end, *style)
        elif shape == 1:
            cv2.rectangle(canvas, start, end, *style)
        else:
            text = bytes(rng.integers(48, 123, 8).tolist()).decode()
            cv2.putText(canvas, text, start, 0, rng.uniform(0.3, 1.2), *style)
    return from_bytes(canvas)
