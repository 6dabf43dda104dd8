"""`Picture` -> file or PIL image, with a note for whatever the format cannot hold."""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from restore_cli import formats
from restore_cli.errors import ImageError, reason
from restore_cli.images import colour, pil
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture, by_rows, convert_depth, white
from restore_cli.system import atomic

DEFAULT_QUALITY = 95
LOSSLESS_FROM_ANY = ("WEBP", "JXL")
METADATA_NAMES = {
    **{name: name.upper() for name in ("exif", "xmp", "iptc", "dpi")},
    **{name: name for name in ("comment", "text", "calibration")},
    **{"geo": "georeferencing", "nodata": "no-data value"},
}


def save(
    picture: Picture, path: str | os.PathLike[str], *, quality: int | None = None
) -> tuple[str, ...]:
    """Write atomically, in the format of the extension. Returns a line for each thing lost."""
    kind = formats.format_of(Path(path).suffix)
    try:
        with atomic.replacing(Path(path)) as file:
            return encode(picture, file, kind, quality=quality)
    except OSError as error:
        raise ImageError(f"cannot write {path}: {reason(error).lower()}") from error


def encode(
    picture: Picture, file: BinaryIO, kind: str, *, quality: int | None = None
) -> tuple[str, ...]:
    """Encoders only make bytes. All of them reach `file` here, so no short write goes unseen."""
    formats.check_writable(kind, picture.size)
    row, lost = formats.FORMATS[kind], list[str]()
    exact = picture.lossless and (kind in LOSSLESS_FROM_ANY or kind == picture.format != "JPEG")
    codec = import_module(f"restore_cli.images.{row.module}")
    try:
        picture = _fit_pixels(_fit_colour(replace(picture, notes=()), kind), kind)
        picture = _fit_metadata(picture, kind, lost)
        parts = list(codec.encode(picture, quality or (None if exact else DEFAULT_QUALITY), lost))
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each encoder has its own exceptions
        raise ImageError(f"cannot be written as {kind} ({reason(error)})") from error
    for part in parts:
        rest = memoryview(part).cast("B")
        while rest:
            rest = rest[file.write(rest) :]
    names = ", ".join(dict.fromkeys(lost))
    return (*picture.notes, f"{kind} cannot hold its {names}") if lost else picture.notes


def to_pil(picture: Picture) -> Image.Image:
    """With the metadata in `info`. Pillow holds colour in 8 bits only."""
    picture = _fit_colour(picture, "TIFF")
    if picture.pixels.shape[2] > 1 or picture.pixels.dtype not in (np.uint16, np.int32, np.float32):
        picture = _as_integers(picture, np.dtype(np.uint8))
    return pil.as_image(picture)


def _with_colour(picture: Picture, new: np.ndarray, note: str) -> Picture:
    """With sRGB pixels in place of its own."""
    if picture.alpha is not None:
        new = np.dstack([new, convert_depth(picture.alpha, new.dtype)])
    return replace(picture, pixels=new, metadata=colour.untagged(picture.metadata)).noting(note)


def _fit_colour(picture: Picture, kind: str) -> Picture:
    """The same colours in the tags that the format has, or else converted to sRGB."""
    found, held = picture.metadata, formats.FORMATS[kind].metadata.split()
    grey = picture.colour.shape[2] == 1
    if found.cicp and colour.is_hdr(found) and "cicp" not in held:
        cicp, peak = found.cicp, float(picture.colour.max()) / white(picture.pixels.dtype)
        mapped = by_rows(picture.colour, lambda rows: colour.tone_map(rows, cicp, peak))
        return _with_colour(picture, mapped, f"{kind} has no HDR, so it was tone-mapped to sRGB")
    if "gamma" not in held and not (found.cicp and "cicp" in held):
        found = colour.as_profile(found, grey=grey and kind != "WEBP")
        picture = replace(picture, metadata=found)
    if not found.icc:
        return picture
    space = colour.profile_space(found.icc)
    stored_grey = grey and kind != "WEBP"
    if "icc" in held and (space == "rgb" or (space == "gray" and stored_grey)):
        return picture
    source = picture if picture.pixels.dtype.kind == "u" else _as_integers(picture, np.dtype("u2"))
    if space == "gray" and not grey:  # such as a tinted overlay
        flat = colour.convert(source.colour.reshape(len(source.pixels), -1, 1), found.icc)
        converted = None if flat is None else flat.reshape(source.colour.shape)
    else:
        converted = colour.convert(source.rgb if space == "rgb" else source.colour, found.icc)
    if converted is None:
        return _with_colour(
            picture, picture.colour, "its colour profile is unusable, and was left out"
        )
    return _with_colour(
        source, converted, f"{kind} cannot hold its profile, so it was converted to sRGB"
    )


def _as_integers(picture: Picture, dtype: np.dtype) -> Picture:
    """Floats far above 1 and 32-bit integers are counts, whose type does not say what white is."""
    pixels, scale = picture.pixels, np.ones(picture.pixels.shape[2], np.float32)
    is_float = pixels.dtype.kind == "f"
    if not is_float and pixels.itemsize < 4:
        return replace(picture, pixels=convert_depth(pixels, dtype))
    visible = picture.colour if (hidden := picture.hidden) is None else picture.colour[~hidden]
    if visible.size and (not is_float or visible.mean(dtype=np.float64) > 8):
        peak = float(visible.max())
        full = (
            255 if is_float and peak < 512 else max(white(dtype), 2 ** int(peak).bit_length() - 1)
        )
        scale[: picture.colour.shape[2]] = full / white(pixels.dtype)
        if picture.alpha is not None and 1 < picture.alpha.max() <= full:
            scale[-1] = scale[0]
        picture = picture.noting(f"{full} was taken as white")
    return replace(picture, pixels=by_rows(pixels, lambda rows: np.nan_to_num(rows / scale), dtype))


def _fit_pixels(picture: Picture, kind: str) -> Picture:
    row, dtype = formats.FORMATS[kind], picture.pixels.dtype
    if row.types and dtype.name not in row.types.split():
        picture = _as_integers(picture, new := np.dtype(row.types.split()[-1]))
        had = {"f": "float values were clipped and", "i": "signed values were clipped and"}.get(
            dtype.kind, f"{picture.bits or 8 * dtype.itemsize} bits were"
        )
        picture = picture.noting(f"{had} cut to {8 * new.itemsize} bits, all that {kind} holds")
    if picture.alpha is not None and not row.alpha:
        if picture.alpha.min() == 255:
            picture = replace(picture, pixels=picture.colour)
        else:
            flat = by_rows(picture.pixels, lambda rows: 1 + (rows[..., :-1] - 1) * rows[..., -1:])
            note = f"{kind} has no transparency, so it was flattened onto white"
            picture = replace(picture, pixels=flat).noting(note)
    return replace(picture, pixels=np.ascontiguousarray(picture.pixels))


def _fit_metadata(picture: Picture, kind: str, lost: list[str]) -> Picture:
    held, found, empty = formats.FORMATS[kind].metadata.split(), picture.metadata, Metadata()
    if picture.bands is not None and kind != "TIFF":
        lost.append("further bands")
    for name, label in METADATA_NAMES.items():
        if name not in held and getattr(found, name) != getattr(empty, name):
            lost += [] if name == "calibration" and found.dpi else [label]
            found = replace(found, **{name: getattr(empty, name)})
    return replace(picture, metadata=found)
