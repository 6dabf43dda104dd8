"""Files, PIL images and arrays <-> `Picture`. Owns orientation, depth, alpha and metadata."""

from restore_cli.images.masks import read_mask, write_mask
from restore_cli.images.picture import Picture, convert_depth, white
from restore_cli.images.pil import from_pil
from restore_cli.images.reading import read, read_named
from restore_cli.images.writing import encode, save, to_pil

__all__ = [
    "Picture",
    "convert_depth",
    "encode",
    "from_pil",
    "read",
    "read_mask",
    "read_named",
    "save",
    "to_pil",
    "white",
    "write_mask",
]
