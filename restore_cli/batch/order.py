"""Everything that is asked of a batch, as plain data that can be sent to another machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from restore_cli import formats


@dataclass(frozen=True)
class Order:
    task: str
    model: Mapping[str, Any]
    """The arguments of `api.load`, less the device."""
    format: str | None = None
    quality: int | None = None
    strip_metadata: bool = False
    max_megapixels: float = formats.MAX_MEGAPIXELS
    crop: tuple[int, int, int, int] | None = None
    only: tuple[str, ...] = ()
    cutout: bool = False
