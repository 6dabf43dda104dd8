"""Masks of a data set -> class indices."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from restore_cli import images
from restore_cli.errors import ImageError
from restore_cli.masks.classes import IGNORED, Classes


def read(path: Path, classes: Classes, ignored: Collection[int]) -> np.ndarray:
    """Uint8 (H, W) indices into `classes`. 255 is ignored too, unless it is a class's value."""
    values = images.read_mask(path).values
    present = set(np.bincount(values.ravel()).nonzero()[0].tolist())
    meaning = dict.fromkeys(ignored, IGNORED) | {c.value: i for i, c in enumerate(classes)}
    if strange := present - {*meaning, IGNORED}:
        raise ImageError(
            f"{path}: has the value {min(strange)}, which stands for no class; in classes.txt, "
            f"give each class its value, or add '{min(strange)} ignore'"
        )
    if (
        len(classes) == 2
        and IGNORED in present - meaning.keys()
        and classes[1].value not in present
    ):
        raise ImageError(
            f"{path}: is black and white; in classes.txt, say what white is: "
            f"'255 {classes[1].name}' or '255 ignore'"
        )
    return np.array([meaning.get(value, IGNORED) for value in range(256)], np.uint8)[values]


def check_size(name: object, pixels: np.ndarray, mask_name: object, mask: np.ndarray) -> None:
    if pixels.shape[:2] != mask.shape[:2]:
        sizes = (f"{x.shape[1]}x{x.shape[0]}" for x in (pixels, mask))
        raise ImageError(f"{name} is {next(sizes)}, but {mask_name} is {next(sizes)}.")
