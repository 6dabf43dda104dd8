"""BMP, through Pillow's own class: `Image.open` has a size limit that is not ours to change."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from PIL.BmpImagePlugin import BmpImageFile

from restore_cli.images import decode, pil
from restore_cli.images.picture import Picture


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data = file.read()
    if (end := int.from_bytes(data[2:6], "little")) > 26:  # some writers leave the size out
        decode.check_end(data, end, [])
    return pil.read(BmpImageFile(io.BytesIO(data)), request)


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[memoryview]:
    yield pil.encode(picture, "BMP")
