"""A picture as a network sees it: normally exposed floats, with nothing of its hidden pixels."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from restore_cli.images import exposure
from restore_cli.images.exposure import Exposure
from restore_cli.images.picture import Picture, convert_depth

BAND_PIXELS = 1 << 19
PUT_OUT = 0.3  # a fall from white, beyond which a pixel starts to lose what lay above it
GREY_TOLERANCE = 2.01 / 255  # what a lossy codec adds to a grey picture


@dataclass(frozen=True, eq=False)
class Feed:
    """Holds the stored values, and makes floats only of the part that is asked for."""

    colour: np.ndarray
    """(H, W, 1 or 3), of any number type."""
    hidden: np.ndarray | None
    exposure: Exposure
    clip: bool = True
    """If off, values outside 0-1 are noise, which the network is to see."""

    @classmethod
    def of(
        cls, picture: Picture, *, adapt: bool = True, hazy: bool = False, clip: bool = True
    ) -> Self:
        """With `adapt`, the exposure is measured, and grey stored as RGB is fed as grey."""
        hidden, as_stored = picture.hidden, Exposure.as_stored(picture.pixels.dtype)
        if not adapt:
            return cls(picture.colour, hidden, as_stored, clip)
        measured = exposure.measure(picture, hidden, hazy=hazy)
        feed = cls(picture.colour, hidden, measured, clip or measured != as_stored)
        return replace(feed, colour=feed.colour[..., 1:2]) if feed._is_grey_as_rgb() else feed

    @property
    def shape(self) -> tuple[int, int]:
        return self.colour.shape[0], self.colour.shape[1]

    def __getitem__(self, part: slice | tuple[slice, slice]) -> Self:
        hidden = None if self.hidden is None else self.hidden[part]
        hidden = hidden if hidden is not None and hidden.any() else None
        return replace(self, colour=self.colour[part], hidden=hidden)

    def showing(self, colour: np.ndarray) -> Self:
        """The same way of showing, for other values of the same picture."""
        is_grey = self.colour.shape[2] < colour.shape[2]
        return replace(self, colour=colour[..., 1:2] if is_grey else colour)

    def bands(self) -> list[Self]:
        """Strips of rows, each small enough to hold in float."""
        rows = max(1, BAND_PIXELS // self.shape[1])
        return [self[top : top + rows] for top in range(0, self.shape[0], rows)]

    def shown(self) -> np.ndarray:
        """Float32 (H, W, 1 or 3). Hidden pixels take the colour of the nearest visible one."""
        return _filled(self.exposed(), self.hidden)

    def resized(self, height: int, width: int, method: int = cv2.INTER_AREA) -> np.ndarray:
        """`shown` at another size."""
        if self._is_plain() and self.colour.dtype in (np.uint8, np.uint16, np.float32):
            return replace(self, colour=_resize(self.colour, height, width, method)).shown()
        strips = []
        for band in self.bands():
            visible = np.ones(band.shape, bool) if band.hidden is None else ~band.hidden
            planes = band.exposed(), visible.astype(np.float32)
            strips.append(np.dstack([_resize(p, len(p), width, method) for p in planes]))
        small = _resize(np.vstack(strips), height, width, method)
        return _filled(small[..., :-1] / np.maximum(small[..., -1:], 1e-6), small[..., -1] < 1e-6)

    def for_segmenting(self, height: int, width: int, *, smooth: bool) -> np.ndarray:
        """Float32 RGB. An ordinary picture is resized in 8 bits, as SETR's protocol has it."""
        feed = self
        if self._is_plain():
            feed = Feed(convert_depth(self.colour, np.uint8), None, Exposure.as_stored(np.uint8))
        method = cv2.INTER_AREA if smooth and height < self.shape[0] else cv2.INTER_LINEAR
        return Picture(feed.resized(height, width, method)).rgb.copy()

    def stored_change(self, shown: np.ndarray, change: np.ndarray) -> np.ndarray:
        """What to add to `colour` so that `shown` moves by `change`; 0 where it is hidden.

        What lies above white is kept, unless the model puts the pixel out, as it does a hot one.
        """
        stored = self.exposure.stored_change(shown, change)
        if self.clip and not self._is_bounded() and change.min() < -PUT_OUT:
            at = (shown == 1) & (change < -PUT_OUT) & np.isfinite(self.colour)
            excess = self.colour[at] - self.exposure.undo(shown[at])
            stored[at] -= excess * np.minimum(4 * (-change[at] - PUT_OUT), 1)
        return _blanked(stored, self.hidden)

    def exposed(self) -> np.ndarray:
        """Float32 (H, W, 1 or 3), with 0 where it is hidden."""
        exposed = self.exposure.apply(self.colour)
        if self.clip and not self._is_bounded():
            exposed.clip(0, 1, out=exposed)
        return _blanked(exposed, self.hidden)

    def _is_bounded(self) -> bool:
        """Whether the number type alone keeps the values between black and white."""
        return self.colour.dtype.kind == "u" and self.exposure == Exposure.as_stored(
            self.colour.dtype
        )

    def _is_plain(self) -> bool:
        return self.hidden is None and self.exposure == Exposure.as_stored(self.colour.dtype)

    def _is_grey_as_rgb(self) -> bool:
        def is_grey(part: Feed) -> bool:
            exposed = part.exposed()
            return all(
                abs(exposed[..., i] - exposed[..., 1]).max() <= GREY_TOLERANCE for i in (0, 2)
            )

        glance = self[:: 1 + self.shape[0] // 32, :: 1 + self.shape[1] // 32]
        return self.colour.shape[2] == 3 and all(map(is_grey, [glance, *self.bands()]))


def has_highlights(pixels: np.ndarray) -> bool:
    """Whether a float array is brighter than white in earnest, not just through unclipped noise."""
    brightest = pixels.max()
    if not 1 < brightest <= 2.25:
        return not brightest <= 1  # true for NaN too
    return bool(cv2.blur(convert_depth(pixels, np.float32), (9, 9)).max() > 1.15)


def _resize(pixels: np.ndarray, height: int, width: int, method: int) -> np.ndarray:
    return cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)


def _blanked(pixels: np.ndarray, hidden: np.ndarray | None) -> np.ndarray:
    if hidden is None:
        return pixels
    return cv2.copyTo(pixels, (~hidden).view(np.uint8)).reshape(pixels.shape)


def _filled(colour: np.ndarray, hidden: np.ndarray | None) -> np.ndarray:
    if hidden is None or hidden.all() or not hidden.any():
        return colour
    _, nearest = cv2.distanceTransformWithLabels(
        hidden.astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return colour[~hidden][nearest - 1]  # labels count the visible pixels row by row, from 1
