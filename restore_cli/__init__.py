"""Denoise, deblur, derain, dehaze and segment pictures.

>>> import restore_cli
>>> denoise = restore_cli.load("denoise")
>>> restore_cli.save(denoise("photo.jpg"), "clean.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from restore_cli.errors import CheckpointError, DownloadError, ImageError, RestoreError, UsageError
from restore_cli.events import Listener

if TYPE_CHECKING:
    from restore_cli.api import Chain, Restorer, Segmenter, load
    from restore_cli.images import Picture, read, save, to_pil
    from restore_cli.masks.segmentation import Segmentation

__version__ = "0.2.0"
__all__ = [
    "Chain",
    "CheckpointError",
    "DownloadError",
    "ImageError",
    "Listener",
    "Picture",
    "RestoreError",
    "Restorer",
    "Segmentation",
    "Segmenter",
    "UsageError",
    "load",
    "read",
    "save",
    "to_pil",
]


def __getattr__(name: str) -> Any:
    """Names that need torch or Pillow are imported on first use, so that `--help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "images" if name in ("Picture", "read", "save", "to_pil") else "api"
    return getattr(import_module(f"{__name__}.{module}"), name)
