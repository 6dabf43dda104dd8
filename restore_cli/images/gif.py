"""GIF, which is only read."""

import io
import re
from typing import BinaryIO

from PIL.GifImagePlugin import GifImageFile

from restore_cli.errors import ImageError
from restore_cli.images import decode, pil
from restore_cli.images.picture import Picture


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data = file.read()
    if re.search(rb"\0;GIF8[79]a", data):
        raise ImageError(decode.SEVERAL)
    return pil.read(GifImageFile(io.BytesIO(data)), request)
