"""The steps that every reader shares: limits, colour models, orientation and metadata."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from restore_cli import formats
from restore_cli.errors import ImageError
from restore_cli.images import colour
from restore_cli.images.metadata import Metadata, notes_for
from restore_cli.images.picture import Picture, by_rows

TRUNCATED = "is truncated: the file ends before the picture does"
SEVERAL = "has several frames, one after another; save each as a file of its own first"
PALETTE = "palette indices"
# What may stand between the frames of a stream: padding, and the headers of multipart MIME.
GAP = re.compile(rb"[\0\s]*(?:--[ -~]*\r?\n(?:[ -~]+\r?\n)*\r?\n)?(?:\xff+(?=\xff\xd8))?")


class Request(NamedTuple):
    max_megapixels: float = formats.MAX_MEGAPIXELS
    indices: bool = False
    """Whether a palette picture is wanted as its indices, with `PALETTE` for its format."""

    def check(self, width: int, height: int, frames: int = 1) -> None:
        """Call it with what the header says, before any pixel is decoded."""
        if (megapixels := width * height / 1e6) > self.max_megapixels:
            raise ImageError(
                f"is {width}x{height} ({megapixels:,.0f} megapixels), over the limit of "
                f"{self.max_megapixels:g}; --max-megapixels raises it"
            )
        if frames > 1:
            raise ImageError(f"has {frames} frames or pages; save each as a file of its own first")
        if not megapixels:
            raise ImageError(f"is damaged: its header gives the size {width}x{height}")


def next_picture(data: bytes, end: int) -> int | None:
    """Where another file starts, if one follows straight after `end`."""
    gap = GAP.match(data, min(end, len(data)))
    starts = (end, gap.end() if gap else end)
    return next((at for at in starts if formats.identify(data[at : at + 64])), None)


def check_end(data: bytes, end: int, lost: list[str]) -> None:
    """Refuse further frames after the end of a picture, and note anything else that is there."""
    if next_picture(data, end) is not None:
        raise ImageError(SEVERAL)
    if len(data[end:].strip(b"\0\xff")) > 256:
        lost.append("data after the picture")


def finish(
    pixels: np.ndarray, found: Metadata, lost: list[str], *, turn: int | None = None, **fields: Any
) -> Picture:
    """The upright picture, from stored pixels and all that the file says.

    `turn` is the orientation, for a format where EXIF's does not count.
    """
    turn = turn or found.orientation
    if (bands := fields.pop("bands", None)) is not None:
        fields["bands"] = upright(bands, turn)
    if pixels.shape[2:] >= (3,):
        found = colour.with_exif_space(found)
    picture = Picture(upright(pixels, turn), found.cleaned(lost), **fields)
    return picture.noting(*notes_for(lost))


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """An upright view of pixels that were stored with this EXIF orientation."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = np.ascontiguousarray(np.atleast_3d(pixels))
    if orientation == 1:
        return pixels
    whole = pixels.view(f"V{pixels.shape[2] * pixels.itemsize}")  # moves a pixel in one step
    return turned(whole, orientation).copy().view(pixels.dtype)


def from_cmyk(inks: np.ndarray, found: Metadata) -> tuple[np.ndarray, Metadata, str]:
    """sRGB pixels, their metadata, and a note."""
    how = " through its profile"
    rgb = colour.convert(inks, found.icc) if found.icc and inks.dtype.kind == "u" else None
    if rgb is None:
        rgb, how = by_rows(inks, lambda ink: (1 - ink[..., :3]) * (1 - ink[..., 3:])), ""
    return rgb, replace(found, icc=None), f"CMYK was converted to sRGB{how}"


def from_lab(lab: np.ndarray, found: Metadata, *, signed: bool) -> tuple[np.ndarray, Metadata, str]:
    """Likewise, from unsigned samples; if `signed`, a* and b* are in two's complement."""
    span = 256 - 256 / 2 ** (8 * lab.itemsize)

    def convert(rows: np.ndarray) -> np.ndarray:
        rows *= (100, span, span)
        rows[..., 1:] = (rows[..., 1:] + 128.001) % 256 - 128 if signed else rows[..., 1:] - 128
        return colour.lab_to_srgb(rows)

    return by_rows(lab, convert), replace(found, icc=None), "Lab was converted to sRGB"


def unpremultiplied(pixels: np.ndarray) -> np.ndarray:
    def divide(rows: np.ndarray) -> np.ndarray:
        np.divide(rows[..., :-1], rows[..., -1:], out=rows[..., :-1], where=rows[..., -1:] > 0)
        return rows

    return by_rows(pixels, divide)
