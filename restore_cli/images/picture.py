"""A decoded picture, held in its own number type."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from restore_cli.errors import ImageError
from restore_cli.images.colour import Transfer, declared_transfer
from restore_cli.images.metadata import Metadata, notes_for


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright pixels and everything else that the file said."""

    pixels: np.ndarray
    """(H, W, C) grey, grey + alpha, RGB or RGBA; integers of up to 32 bits, signed or not,
    or float with white at 1."""
    metadata: Metadata = field(default_factory=Metadata)
    format: str | None = None
    """The format of the file that it came from."""
    lossless: bool = True
    notes: tuple[str, ...] = ()
    """What the user should hear about this picture, one line each."""
    bands: np.ndarray | None = None
    """(H, W, N) further channels that are neither colour nor alpha, such as near infrared."""
    bits: int | None = None
    """How many the file had, if fewer than its type: 10 or 12 bits are scaled up to fill 16."""
    alpha_band: int = 0
    """How many of `bands` came before alpha in the file."""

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

    @property
    def transfer(self) -> Transfer | None:
        """The curve that the file declares, if it declares one."""
        return declared_transfer(self.metadata)

    @property
    def hidden(self) -> np.ndarray | None:
        """Boolean (H, W), or None if there is none: the pixels that must neither change nor
        influence others. They are fully transparent, no-data in every channel, or not finite."""
        masks = [] if self.alpha is None else [self.alpha == 0]
        if self.metadata.nodata is not None:
            with np.errstate(over="ignore"):
                masks.append((self.colour == self.metadata.nodata).all(2))
        if self.pixels.dtype.kind == "f" and not (finite := np.isfinite(self.colour)).all():
            masks.append(~finite.all(2))
        hidden = reduce(np.logical_or, masks) if masks else None
        return hidden if hidden is not None and hidden.any() else None

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def crop(self, x: int, y: int, width: int, height: int) -> Self:
        if x + width > self.size[0] or y + height > self.size[1]:
            raise ImageError(
                f"the crop {x},{y},{width},{height} reaches outside the "
                f"{self.size[0]}x{self.size[1]} picture"
            )
        part = np.s_[y : y + height, x : x + width]
        bands = None if self.bands is None else self.bands[part].copy()
        lost: list[str] = []
        metadata = self.metadata.cropped(x, y, lost)
        cropped = replace(self, pixels=self.pixels[part].copy(), bands=bands, metadata=metadata)
        return cropped.noting(*notes_for(lost))

    def cut_out(self, opacity: np.ndarray) -> Self:
        """With this uint8 (H, W) opacity, and with no trace of what lay where it is 0."""
        alpha, keep = convert_depth(opacity, self.pixels.dtype), opacity > 0
        pixels = np.dstack([self.colour, alpha if self.alpha is None else self.alpha])
        if self.alpha is not None:
            soft = keep & (opacity < 255)
            pixels[soft, -1] = self.alpha[soft] * (opacity[soft] / 255)
        bands = None if self.bands is None else np.where(keep[..., None], self.bands, 0)
        np.copyto(pixels, 0, where=~keep[..., None])
        lost: list[str] = []
        metadata = self.metadata.without_maker_note(lost)
        cut = replace(self, pixels=pixels, bands=bands, metadata=metadata, lossless=True)
        return cut.noting(*notes_for(lost))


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
            exact = np.float32 if into.itemsize < 4 else np.float64
            band = np.multiply(band, white(dtype) / white(band.dtype), dtype=exact)
            into[:] = np.rint(band.clip(np.iinfo(into.dtype).min, white(dtype), out=band), out=band)
    return converted


def rescale_bits(samples: np.ndarray, old: int, new: int) -> np.ndarray:
    """Unsigned samples of `old` bits as `new` bits, with white staying white."""
    if old == new:
        return samples
    table = np.rint(np.linspace(0, 2**new - 1, 2**old)).astype(np.uint8 if new <= 8 else np.uint16)
    return table[samples]


def by_rows(
    pixels: np.ndarray, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike | None = None
) -> np.ndarray:
    """Apply a function of float32 pixels, with white at 1, without a float copy of the whole."""
    dtype, result = dtype or pixels.dtype, None
    for top in range(0, len(pixels), 128):
        rows = np.divide(pixels[top : top + 128], white(pixels.dtype), dtype=np.float32)
        rows = convert_depth(function(rows), dtype)
        if result is None:
            result = np.empty((len(pixels), *rows.shape[1:]), dtype)
        result[top : top + 128] = rows
    return pixels if result is None else result
