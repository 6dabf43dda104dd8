"""File -> `Picture`. The content decides the format, not the name."""

import io
import logging
import os
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from restore_cli import formats
from restore_cli.errors import ImageError, reason
from restore_cli.images import decode
from restore_cli.images.picture import Picture

HEAD = 64
UNSUPPORTED = "not implemented|unsupported|not supported|exceeds limit"

for _library in ("tifffile", "imagecodecs"):  # with no handler, their remarks go to stderr
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read(
    source: str | os.PathLike[str] | bytes,
    *,
    max_megapixels: float = formats.MAX_MEGAPIXELS,
    indices: bool = False,
) -> Picture:
    """Decode a file, or a file's bytes. An `ImageError` says why not, without the name.

    With `indices`, a palette picture comes as its indices instead of its colours.
    """
    request = decode.Request(max_megapixels, indices)
    try:
        if isinstance(source, bytes):
            return _read(io.BytesIO(source), source[:HEAD], "", request)
        path = Path(source)
        with path.open("rb") as file:
            if not file.seekable():
                return read(file.read(), max_megapixels=max_megapixels, indices=indices)
            head = file.raw.read(HEAD)  # past the buffer, or reading the whole would copy it twice
            file.raw.seek(0, os.SEEK_SET)
            return _read(file, head or b"", path.suffix.lower(), request)
    except ImageError:
        raise
    except MemoryError:
        raise ImageError("does not fit in memory") from None
    except Exception as error:  # each decoder has its own exceptions for a damaged file
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(error.strerror.lower()) from error
        cause = reason(error)
        if "truncated" in cause.lower():
            raise ImageError(decode.TRUNCATED) from error
        if isinstance(error, NotImplementedError) or re.search(UNSUPPORTED, cause.lower()):
            raise ImageError(f"has a layout that cannot be read ({cause})") from error
        raise ImageError(f"is damaged or truncated ({cause})") from error


def read_named(path: str | os.PathLike[str], *, indices: bool = False) -> Picture:
    """`read`, for callers that pass the error on as it is: its message starts with the path."""
    try:
        return read(path, indices=indices)
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def _read(file: BinaryIO, head: bytes, extension: str, request: decode.Request) -> Picture:
    if not head:
        raise ImageError("is an empty file")
    kind = formats.identify(head)
    if kind in (None, "TIFF") and formats.READABLE.get(extension) == "RAW":
        kind = "RAW"  # most raw files are TIFFs whose first picture is a preview
    if kind is None:
        what = (
            "a format that cannot be read" if extension in formats.UNSUPPORTED else "not an image"
        )
        raise ImageError(f"is {what} (readable: {', '.join(formats.FORMATS)})")
    codec = import_module(f"restore_cli.images.{formats.FORMATS[kind].module}")
    picture: Picture = codec.read(file, request)
    return replace(picture, format=picture.format or kind)
