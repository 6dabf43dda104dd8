"""PNG at any depth. Libpng does the pixels; the metadata chunks are placed here."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL.PngImagePlugin import putchunk

from restore_cli.images.picture import Picture

SIGNATURE_AND_HEADER = 33
COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEY = b"XML:com.adobe.xmp"
REWRITTEN_TEXT = (XMP_KEY, b"Raw profile type exif", b"exif:")  # may hold the old orientation


def is_deep(head: bytes) -> bool:
    return head[24] == 16


def decode(data: bytes) -> np.ndarray:
    return np.asarray(imagecodecs.png_decode(data))


def side_chunks(file: BinaryIO) -> dict[str, Any]:
    """The colour and text chunks, to be copied as they are."""
    chunks = list(_chunks(file, COLOUR_CHUNKS + TEXT_CHUNKS))
    return {
        "png_colour": tuple(chunk for chunk in chunks if chunk[0] in COLOUR_CHUNKS),
        "png_text": tuple(
            (kind, body)
            for kind, body in chunks
            if kind in TEXT_CHUNKS and not body.startswith(REWRITTEN_TEXT)
        ),
    }


def _chunks(file: BinaryIO, wanted: tuple[bytes, ...]) -> Iterator[tuple[bytes, bytes]]:
    file.seek(SIGNATURE_AND_HEADER)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", header)
        if kind in wanted:
            yield kind, file.read(length)
            length = 0
        file.seek(length + 4, os.SEEK_CUR)


def write(picture: Picture, file: BinaryIO) -> None:
    # Run-length coding of the differences is as small as the default on photos, and far faster.
    encoded = memoryview(
        imagecodecs.png_encode(
            picture.pixels,
            level=1,
            strategy=imagecodecs.PNG.STRATEGY.RLE,
            filter=imagecodecs.PNG.FILTER.SUB,
        )
    )
    metadata = picture.metadata
    chunks = [*metadata.png_colour, *metadata.png_text]
    if metadata.icc:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)))
    if metadata.dpi:
        per_metre = (round(dpi / 0.0254) for dpi in metadata.dpi)
        chunks.append((b"pHYs", struct.pack(">IIB", *per_metre, 1)))
    if exif := metadata.exif_for(picture.size):
        chunks.append((b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
    if metadata.xmp:
        chunks.append((b"iTXt", XMP_KEY + b"\0" * 5 + metadata.xmp))
    file.write(encoded[:SIGNATURE_AND_HEADER])
    for kind, body in chunks:
        putchunk(file, kind, body)
    file.write(encoded[SIGNATURE_AND_HEADER:])
