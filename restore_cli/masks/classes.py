"""The classes of a segmentation: their names, their colours, and their values in annotations."""

import colorsys
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from restore_cli.errors import UsageError, reason, suggest

FOLDER = Path(__file__).parent / "lists"
PUBLISHED = ("ade20k", "cityscapes", "pascal-context")
IGNORED = 255
"""The index of a pixel that has no class. It also bounds the number of classes."""
NO_CLASS = ("ignore", "ignored", "void", "unlabeled", "unlabelled")
LINE = re.compile(r"(?:(\d+)[\s,:;]+)?(.+?)(?:[\s,;]+(#[0-9a-fA-F]{6}))?")
GOLDEN_RATIO = (1 + 5**0.5) / 2


class Class(NamedTuple):
    name: str
    colour: str
    """#rrggbb"""
    value: int
    """What stands for it in the data set's annotations."""

    @property
    def rgb(self) -> tuple[int, ...]:
        return tuple(bytes.fromhex(self.colour[1:]))


Classes = tuple[Class, ...]


@cache
def published(name: str) -> Classes:
    return read(FOLDER / f"{name}.txt")[0]


def read(path: Path) -> tuple[Classes, set[int]]:
    """The classes in lines of `[VALUE] NAME [#RRGGBB]`, and the values that it says to ignore."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8" if isinstance(error, ValueError) else reason(error).lower()
        raise UsageError(f"Cannot read {path}: {cause}.") from error
    matches = filter(None, (LINE.fullmatch(line.strip()) for line in lines))
    rows = [(int(m[1] or position), m[2], m[3]) for position, m in enumerate(matches)]
    ignored = {value for value, name, _ in rows if name.lower() in NO_CLASS}
    kept = [row for row in rows if row[1].lower() not in NO_CLASS]
    for column in ([value for value, *_ in rows], [key(name) for _, name, _ in kept]):
        for repeated, count in Counter(column).most_common(1):
            if count > 1:
                raise UsageError(f"{path} lists '{repeated}' twice.")
    if not 2 <= len(kept) <= IGNORED or max(value for value, *_ in rows) > 255:
        raise UsageError(f"{path} must list 2 to {IGNORED} classes, with values up to 255.")
    classes = (
        Class(name, (colour or _colour(name, index)).lower(), value)
        for index, (value, name, colour) in enumerate(kept)
    )
    return tuple(classes), ignored


def named(names: Sequence[str]) -> Classes:
    if len(names) > IGNORED:
        raise ValueError(f"a mask holds at most {IGNORED} classes, not {len(names)}")
    return tuple(Class(name, _colour(name, index), index) for index, name in enumerate(names))


def renamed(classes: Classes, names: Sequence[str]) -> Classes:
    """`classes` if these are mostly their names, which data sets spell in several ways."""
    same = sum(key(known.name) == key(name) for known, name in zip(classes, names, strict=True))
    return classes if same > 0.8 * len(classes) else named(names)


def key(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))


def find(classes: Classes, names: Iterable[str]) -> list[int]:
    """The index of each name, whatever its letter case."""
    known = {key(entry.name): index for index, entry in enumerate(classes)}
    for name in (names := list(names)):
        if key(name) not in known:
            raise UsageError(f"This model has no class '{name}'. {suggest(name, known)}")
    return [known[key(name)] for name in names]


def _colour(name: str, index: int) -> str:
    """A familiar class keeps its familiar colour; the others get hues far from each other."""
    for entry in published("cityscapes"):
        if key(name) == entry.name:
            return entry.colour
    shade = colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, (0.9, 0.6)[index % 2], 1 - index % 3 / 6)
    return "#" + bytes(round(255 * part) for part in shade).hex()
