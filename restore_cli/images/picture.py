"""A decoded picture, held in its own number type."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from restore_cli.errors import ImageError
from restore_cli.images.metadata import Metadata


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright pixels and everything else that the file said."""

    pixels: np.ndarray
    """(H, W, C) grey, grey + alpha, RGB or RGBA; uint8, uint16, or float with white at 1."""
    metadata: Metadata = field(default_factory=Metadata)
    format: str | None = None
    """The format of the file that it came from."""
    lossless: bool = True
    notes: tuple[str, ...] = ()
    """What the user should hear about this picture, one line each."""

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def colour(self) -> np.ndarray:
        """A (H, W, 1) or (H, W, 3) view without alpha."""
        return self.pixels[..., : 1 if self.pixels.shape[2] < 3 else 3]

    @property
    def alpha(self) -> np.ndarray | None:
        return self.pixels[..., -1] if self.pixels.shape[2] in (2, 4) else None

    @property
    def rgb(self) -> np.ndarray:
        """A read-only (H, W, 3) view."""
        return np.broadcast_to(self.colour, (*self.pixels.shape[:2], 3))

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def crop(self, x: int, y: int, width: int, height: int) -> Self:
        if x + width > self.size[0] or y + height > self.size[1]:
            raise ImageError(
                f"the crop {x},{y},{width},{height} reaches outside the "
                f"{self.size[0]}x{self.size[1]} picture"
            )
        return replace(self, pixels=self.pixels[y : y + height, x : x + width].copy())


def white(dtype: DTypeLike) -> int:
    return 1 if np.dtype(dtype).kind == "f" else int(np.iinfo(np.dtype(dtype).name).max)


def convert_depth(pixels: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Rescale by the types' ranges, never by the content. Integers are clipped and rounded."""
    if pixels.dtype == dtype:
        return pixels
    converted = np.empty(pixels.shape, dtype)
    for top in range(0, len(pixels), 128):
        band, into = pixels[top : top + 128], converted[top : top + 128]
        if into.dtype.kind == "f":
            np.divide(band, white(band.dtype), out=into, dtype=np.float32)
        else:
            band = np.multiply(band, white(dtype) / white(band.dtype), dtype=np.float32)
            into[:] = np.rint(band.clip(0, white(dtype), out=band), out=band)
    return converted
