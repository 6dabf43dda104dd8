"""File or PIL image -> `Picture`. The content decides the format, not the name."""

import io
import os
import struct
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from restore_cli import formats
from restore_cli.errors import ImageError, reason
from restore_cli.images import decode, heif, metadata
from restore_cli.images.picture import Picture

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
INDICES = "palette indices"
PILLOW_FORMATS = ("Jpeg", "Png", "WebP", "Bmp", "Gif", "Avif")


def read(
    source: str | os.PathLike[str] | bytes,
    *,
    max_megapixels: float = formats.MAX_MEGAPIXELS,
    indices: bool = False,
) -> Picture:
    """Decode a file, or a file's bytes. An `ImageError` says why not, without the name.

    With `indices`, a palette picture comes as its indices instead of its colours.
    """
    try:
        if isinstance(source, bytes):
            return _read(io.BytesIO(source), "", max_megapixels, indices)
        path = Path(source)
        with path.open("rb") as file:
            seekable = file if file.seekable() else io.BytesIO(file.read())
            return _read(seekable, path.suffix.lower(), max_megapixels, indices)
    except ImageError:
        raise
    except MemoryError:
        raise ImageError("does not fit in memory") from None
    except Exception as error:  # each decoder has its own exceptions for a damaged file
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(error.strerror.lower()) from error
        if "truncated" in str(error).lower():
            raise ImageError(decode.TRUNCATED) from error
        raise ImageError(f"is damaged or truncated ({reason(error)})") from error


def read_named(path: str | os.PathLike[str], *, indices: bool = False) -> Picture:
    """`read`, for callers that pass the error on as it is: its message starts with the path."""
    try:
        return read(path, indices=indices)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def from_pil(image: Image.Image) -> Picture:
    image.load()
    exif = image.getexif()
    info = dict(image.info)
    if image.format in ("JPEG", "MPO", "TIFF") and not info.get("jfif_unit"):
        info.pop("dpi", None)  # Pillow's value is EXIF's, or else made up
    found = metadata.collect(exif, info)
    return decode.from_pillow(image, found, orientation=metadata.orientation(exif))


def _read(file: BinaryIO, extension: str, max_megapixels: float, indices: bool) -> Picture:
    head = file.read(4096)
    file.seek(0)
    if not head:
        raise ImageError("is an empty file")
    if formats.READABLE.get(extension) == "RAW":
        raise ImageError(decode.RAW_ADVICE)
    if head.startswith(TIFF_MAGIC):
        from restore_cli.images import tiff

        return tiff.read(file, max_megapixels)
    if head[4:8] == b"ftyp" and head[8:12] in heif.BRANDS and b"avif" not in head[:64]:
        return heif.read(file, max_megapixels)
    for plugin in PILLOW_FORMATS:
        # Not Image.open, whose size limit is a global that belongs to the program using us.
        import_module(f"PIL.{plugin}ImagePlugin")
        opener, accepts = Image.OPEN[plugin.upper()]
        if accepts and accepts(head[:16]) is True:
            image = opener(file, "")
            frames = 1 if plugin == "Jpeg" else getattr(image, "n_frames", 1)
            decode.check_header(image.size, frames, max_megapixels)
            if indices and image.mode in ("P", "1"):
                return Picture(np.array(image, np.uint8)[..., None], format=INDICES)
            return _read_with_pillow(image, plugin.upper(), file, head)
    what = "a format that cannot be read" if extension in formats.UNSUPPORTED else "not an image"
    raise ImageError(f"is {what} (JPEG, PNG, TIFF, WebP, AVIF, HEIC, BMP and GIF are supported)")


def _read_with_pillow(image: Any, kind: str, file: BinaryIO, head: bytes) -> Picture:
    frames = getattr(image, "n_frames", 1)
    lossless = _is_lossless(kind, file, head)
    picture = replace(from_pil(image), format=kind, lossless=lossless)
    if kind == "PNG":
        from restore_cli.images import png

        picture = replace(picture, metadata=replace(picture.metadata, **png.side_chunks(file)))
        if png.is_deep(head):  # Pillow has kept only the high bytes
            file.seek(0)
            pixels = png.decode(file.read())
            turn = metadata.orientation(image.getexif())
            picture = replace(picture, pixels=decode.upright(pixels, turn))
    if kind == "AVIF" and (at := head.find(b"av1C")) > 0 and head[at + 6] & 0x40:
        picture = picture.noting("its 10 or 12 bits were cut to 8")
    if kind == "JPEG" and (frames > 1 or b"hdrgm:" in (picture.metadata.xmp or b"")):
        picture = picture.noting("only the main picture was kept, not its preview or gain map")
    return picture


def _is_lossless(kind: str, file: BinaryIO, head: bytes) -> bool:
    if kind == "AVIF":  # only lossless files store RGB instead of YUV
        return (at := head.find(b"colrnclx")) > 0 and head[at + 12 : at + 14] == b"\0\0"
    if kind != "WEBP":
        return kind != "JPEG"
    file.seek(12)
    while True:
        chunk, length = struct.unpack("<4sI", file.read(8))
        if chunk in (b"VP8L", b"VP8 "):
            return bool(chunk == b"VP8L")
        file.seek(length + length % 2, os.SEEK_CUR)
