"""Files whose pixel values are class numbers."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from restore_cli.errors import ImageError
from restore_cli.images.decode import PALETTE
from restore_cli.images.reading import read_named


class Mask(NamedTuple):
    values: np.ndarray
    """Uint8 (H, W): a palette file's indices, or a grey file's values."""
    has_palette: bool


def read_mask(path: Path) -> Mask:
    picture = read_named(path, indices=True)
    values = picture.colour[..., 0]
    if not picture.lossless:
        raise ImageError(f"{path}: is saved with loss, which changes class numbers; use PNG")
    if (picture.colour != values[..., None]).any():
        raise ImageError(f"{path}: holds colours, not class numbers; save it as grey or palette")
    if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() <= 255:
        raise ImageError(f"{path}: class numbers must be whole and from 0 to 255")
    return Mask(values.astype(np.uint8), picture.format == PALETTE)


def write_mask(labels: np.ndarray, colours: Sequence[Sequence[int]], file: BinaryIO) -> None:
    """A palette PNG, of 8 bits even for few classes: not every reader unpacks fewer."""
    image = Image.fromarray(labels)
    image.putpalette([part for colour in colours for part in colour])
    image.save(file, "PNG", bits=8, compress_type=zlib.Z_RLE)
