"""WebP. It is read through libwebp itself, because Pillow refuses the largest ones."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import imagecodecs

from restore_cli.errors import ImageError
from restore_cli.images import decode, exif, pil
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data, lost = file.read(), list[str]()
    if (end := 8 + int.from_bytes(data[4:8], "little")) > len(data) + 1:
        raise ImageError(decode.TRUNCATED)
    at, frames, chunks = 12, 0, dict[bytes, bytes]()
    while at + 8 <= min(end, len(data)):
        kind, length = struct.unpack_from("<4sI", data, at)
        chunks.setdefault(kind, data[at + 8 : at + 8 + length])
        at, frames = at + 8 + length + length % 2, frames + (kind == b"ANMF")
    request.check(*_size(chunks), frames)
    decode.check_end(data, end, lost)
    found = Metadata(
        **exif.parse(chunks.get(b"EXIF"), lost), icc=chunks.get(b"ICCP"), xmp=chunks.get(b"XMP ")
    )
    lossless = b"VP8L" in chunks or chunks.get(b"ANMF", b"")[16:20] == b"VP8L"
    return decode.finish(imagecodecs.webp_decode(data, index=0), found, lost, lossless=lossless)


def _size(chunks: dict[bytes, bytes]) -> tuple[int, int]:
    if b"VP8X" in chunks:
        sides, bits = chunks[b"VP8X"][4:10], 24
    elif b"VP8L" in chunks:
        sides, bits = chunks[b"VP8L"][1:5], 14
    else:
        width, height = struct.unpack("<HH", chunks.get(b"VP8 ", bytes(10))[6:10])
        return width & 0x3FFF, height & 0x3FFF
    height, width = divmod(int.from_bytes(sides, "little") % 4**bits, 2**bits)
    return width + 1, height + 1


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[memoryview]:
    # Without loss, `quality` is the effort.
    coding = {"quality": quality} if quality else {"lossless": True, "quality": 25, "method": 2}
    block = picture.metadata.exif_block(picture.size)
    yield pil.encode(picture, "WEBP", exif=block, exact=not quality, **coding)
