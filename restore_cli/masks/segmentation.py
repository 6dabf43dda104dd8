"""What `segment` finds in a picture, and the pictures that can be made of it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from restore_cli import formats, images
from restore_cli.errors import UsageError
from restore_cli.images import Picture, convert_depth
from restore_cli.images.feed import Feed
from restore_cli.images.metadata import Metadata
from restore_cli.masks import classes as class_lists
from restore_cli.masks import edges
from restore_cli.masks.classes import Class, Classes
from restore_cli.system import atomic

MOST_IN_A_KEY = 16
SMALLEST_TEXT = 11


@dataclass(frozen=True, eq=False)
class Segmentation:
    labels: np.ndarray
    """Uint8 (H, W): each pixel's index in `classes`, or 255 for what the model cannot name."""
    classes: Classes
    known: Mapping[int, Class]
    """Those that the model can find, by index."""
    model: str
    picture: Picture
    """The picture that was segmented."""

    @cached_property
    def found(self) -> list[dict[str, Any]]:
        """The `index`, `name`, `colour` and `share` of each class present, the largest first."""
        counts = Image.fromarray(self.labels).histogram()
        shares = [
            {"index": i, "name": name, "colour": colour, "share": counts[i] / self.labels.size}
            for i, (name, colour, _) in self.known.items()
            if counts[i]
        ]
        return sorted(shares, key=lambda entry: -entry["share"])

    @property
    def legend(self) -> dict[str, Any]:
        return {"model": self.model, "classes": self.found}

    def write(self, file: BinaryIO) -> None:
        images.write_mask(self.labels, self._palette().tolist(), file)

    def _palette(self) -> np.ndarray:
        """Uint8 (N, 3), with a colour for every index that the model gives."""
        palette = np.zeros((max(len(self.classes), 1 + max(self.known)), 3), np.uint8)
        palette[: len(self.classes)] = [entry.rgb for entry in self.classes]
        return palette

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the labels as a palette PNG."""
        if formats.format_of(Path(path).suffix) != "PNG":
            raise UsageError(f"A mask is a PNG file, which {path} is not.")
        with atomic.replacing(Path(path)) as file:
            self.write(file)

    def mask(self, names: Iterable[str]) -> np.ndarray:
        """Boolean (H, W): where any of these classes is."""
        wanted = np.zeros(256, np.uint8)
        wanted[class_lists.find(self.known, names)] = 1
        return cv2.LUT(self.labels, wanted).view(bool)

    def matte(self, names: Iterable[str]) -> np.ndarray:
        """Uint8 (H, W): `mask` as an opacity, with a soft edge that follows hair and branches."""
        return edges.matte(self.mask(names), Feed.of(self.picture))

    def cutout(self, names: Iterable[str]) -> Picture:
        """The picture, with everything else transparent and blanked."""
        return self.picture.cut_out(self.matte(names))

    def overlay(self, names: Iterable[str] | None = None) -> Picture:
        """The picture tinted by class, or by these classes only, with a key in its corner."""
        shown = class_lists.find(self.known, names) if names else self.known
        bands = [convert_depth(band.exposed(), np.uint8) for band in Feed.of(self.picture).bands()]
        plain = np.ascontiguousarray(Picture(np.vstack(bands)).rgb)
        tinted = cv2.addWeighted(plain, 0.5, self._palette()[self.labels], 0.5, 0)
        if names:
            tinted = np.where(self.mask(names)[..., None], tinted, plain)
        image = Image.fromarray(tinted)
        _draw_key(image, [entry for entry in self.found if entry["index"] in shown])
        tags_hold = self.picture.transfer in (None, "gamma")
        return Picture(
            np.asarray(image), self.picture.metadata.stripped() if tags_hold else Metadata()
        )


def _draw_key(image: Image.Image, found: list[dict[str, Any]]) -> None:
    """As many classes as fit, in letters that grow with the picture."""
    size = max(SMALLEST_TEXT, min(image.size) // 36)
    font, pitch, gap = ImageFont.load_default(size), round(1.3 * size), size // 2
    found = found[: min(MOST_IN_A_KEY, max(0, image.height - 3 * gap) // pitch)]
    lines = [f"{entry['name']}  {entry['share']:.1%}" for entry in found]
    draw = ImageDraw.Draw(image, "RGBA")
    if lines:
        right = 4 * gap + size + max(draw.textlength(line, font) for line in lines)
        draw.rectangle((gap, gap, right, 2 * gap + pitch * len(lines)), (0, 0, 0, 190))
    for row, (entry, line) in enumerate(zip(found, lines, strict=True)):
        top = 2 * gap + row * pitch
        draw.rectangle((2 * gap, top, 2 * gap + size - 2, top + size - 2), entry["colour"], "white")
        draw.text((3 * gap + size, top + size / 2), line, "white", font, anchor="lm")
