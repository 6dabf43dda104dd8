"""`Picture` -> file or PIL image, with a note for whatever the format cannot hold."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from restore_cli import formats
from restore_cli.errors import ImageError, reason
from restore_cli.images import heif
from restore_cli.images.metadata import Metadata, iptc_segment
from restore_cli.images.picture import Picture, convert_depth
from restore_cli.system import atomic

DEFAULT_QUALITY = 95
JPEG_SEGMENT = 65_400


class Capacity(NamedTuple):
    bits: int
    alpha: bool
    longest_side: int
    metadata: tuple[str, ...]


COMMON = ("icc", "exif", "xmp", "dpi")
CAPACITIES = {
    "JPEG": Capacity(8, False, 65_500, (*COMMON, "iptc", "comment")),
    "PNG": Capacity(16, True, 1_000_000, (*COMMON, "png_text")),
    "TIFF": Capacity(64, True, 2**32, (*COMMON, "iptc")),
    "WEBP": Capacity(8, True, 16_383, COMMON),
    "AVIF": Capacity(8, True, 32_768, COMMON),
    "HEIF": Capacity(16, True, 32_768, COMMON),
    "BMP": Capacity(8, False, 2**31, ("dpi",)),
}
METADATA_NAMES = {
    **{name: name.upper() for name in ("exif", "xmp", "iptc", "dpi")},
    **{"icc": "colour profile", "comment": "comment", "png_text": "text"},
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
    formats.check_writable(kind, picture.size)
    try:
        return _encode(picture, file, kind, quality)
    except (ImageError, OSError, MemoryError):
        raise
    except Exception as error:  # odd metadata trips the encoders in many ways
        raise ImageError(f"cannot be written as {kind} ({reason(error)})") from error


def _encode(picture: Picture, file: BinaryIO, kind: str, quality: int | None) -> tuple[str, ...]:
    exact = picture.lossless and quality is None and picture.format == kind
    picture = _fit_metadata(_fit_pixels(replace(picture, notes=()), kind), kind)
    if kind == "PNG":
        from restore_cli.images import png

        png.write(picture, file)
    elif kind == "TIFF":
        from restore_cli.images import tiff

        tiff.write(picture, file)
    elif kind == "HEIF":
        heif.write(picture, file, None if exact else quality or DEFAULT_QUALITY)
        if picture.alpha is not None and not exact:
            picture = picture.noting("HEIF compresses alpha with loss")
    else:
        if kind == "AVIF" and exact:
            picture, quality = picture.noting("AVIF is written almost, not quite, losslessly"), 100
        _bare_pil(picture.pixels).save(file, kind, **_pillow_options(picture, kind, quality))
    return picture.notes


def to_pil(picture: Picture) -> Image.Image:
    """With the metadata in `info`. Pillow holds colour in 8 bits only."""
    deep_grey = picture.pixels.shape[2] == 1 and picture.pixels.dtype in (np.uint16, np.float32)
    image = _bare_pil(picture.pixels if deep_grey else convert_depth(picture.pixels, np.uint8))
    image.info.update(_pillow_metadata(picture))
    return image


def _bare_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _fit_pixels(picture: Picture, kind: str) -> Picture:
    capacity, dtype = CAPACITIES[kind], picture.pixels.dtype
    if dtype.itemsize * 8 > capacity.bits or (dtype.kind == "f" and kind != "TIFF"):
        had = "float values were clipped and" if dtype.kind == "f" else "16 bits were"
        picture = replace(picture, pixels=convert_depth(picture.pixels, f"uint{capacity.bits}"))
        picture = picture.noting(f"{had} cut to {capacity.bits} bits, all that {kind} holds")
    if picture.alpha is not None and not capacity.alpha:
        if picture.alpha.min() == 255:
            return replace(picture, pixels=picture.colour)
        layer = _bare_pil(picture.pixels)
        paper = Image.new(layer.mode[:-1], picture.size, "white")
        paper.paste(layer, mask=layer)
        picture = replace(picture, pixels=np.atleast_3d(np.asarray(paper)))
        picture = picture.noting(f"{kind} has no transparency, so it was flattened onto white")
    return replace(picture, pixels=np.ascontiguousarray(picture.pixels))


def _fit_metadata(picture: Picture, kind: str) -> Picture:
    found, lost = picture.metadata, []
    if kind == "JPEG" and len(found.exif_for(picture.size).tobytes()) > JPEG_SEGMENT:
        details = {t: v for t, v in found.exif.get(IFD.Exif, {}).items() if t != Base.MakerNote}
        found = replace(found, exif={**found.exif, IFD.Exif: details})
        lost.append("maker note")
    for name, label in METADATA_NAMES.items():
        value = getattr(found, name)
        too_long = kind == "JPEG" and name in ("xmp", "iptc") and len(value or "") > JPEG_SEGMENT
        wrong_space = kind == "WEBP" and name == "icc" and (value or b"")[16:20] == b"GRAY"
        if value and (name not in CAPACITIES[kind].metadata or too_long or wrong_space):
            found = replace(found, **{name: getattr(Metadata(), name)})
            lost.append(label)
    picture = replace(picture, metadata=found)
    return picture.noting(f"{kind} cannot hold its {', '.join(lost)}") if lost else picture


def _pillow_metadata(picture: Picture, *, dpi_in_exif: bool = False) -> dict[str, Any]:
    found = picture.metadata
    exif = found.exif_for(picture.size, with_dpi=dpi_in_exif)
    given = {
        "icc_profile": found.icc,
        "exif": exif.tobytes() if exif else None,
        "xmp": found.xmp,
        "dpi": found.dpi,
        "comment": found.comment,
    }
    return {key: value for key, value in given.items() if value}


def _pillow_options(picture: Picture, kind: str, quality: int | None) -> dict[str, Any]:
    options = _pillow_metadata(picture, dpi_in_exif=kind != "JPEG")
    options["quality"] = quality or DEFAULT_QUALITY
    if kind == "JPEG":
        iptc = picture.metadata.iptc
        options |= {"subsampling": "4:4:4", "extra": iptc_segment(iptc) if iptc else b""}
    elif kind == "WEBP" and picture.lossless and quality is None:
        options |= {"lossless": True, "exact": True, "quality": 25, "method": 2}  # here: effort
    elif kind == "AVIF":
        options["subsampling"] = "4:0:0" if picture.colour.shape[2] == 1 else "4:4:4"
        if picture.alpha is not None:
            options["advanced"] = {"alpha:lossless": "1"}
    return options
