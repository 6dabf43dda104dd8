"""Camera raw files."""

from typing import BinaryIO

from restore_cli.errors import ImageError
from restore_cli.images import decode
from restore_cli.images.picture import Picture


def read(file: BinaryIO, request: decode.Request) -> Picture:
    raise ImageError("is a camera raw file; export a 16-bit TIFF first")
