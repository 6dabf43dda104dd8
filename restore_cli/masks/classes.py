"""The classes of a segmentation: their names, their colours, and their values in annotations."""

import colorsys
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

from restore_cli.errors import UsageError, reason, suggest

FOLDER = Path(__file__).parent / "lists"
PUBLISHED = ("ade20k", "cityscapes", "pascal-context")
IGNORED = 255
"""The index of a pixel that has no class. It also bounds the number of classes."""
UNKNOWN = "unknown"
"""The class of what a model cannot name. Under a published numbering, its index is `IGNORED`."""
NO_CLASS = ("ignore", "ignored", "void", "unlabeled", "unlabelled")
SEPARATORS = " \t,;:=|"
GAP = f"[{SEPARATORS}]+"
COMMENT = re.compile(r"^\s*(#|//|sep=.$|__ignore__$).*|\s(#(?![0-9a-fA-F]{6}\b)|//)(\s.*|$)")
HEX_COLOUR = re.compile(rf"{GAP}#([0-9a-fA-F]{{6}})$")
RGB_COLOUR = re.compile(rf"(?:^|{GAP})(\d{{1,3}}){GAP}(\d{{1,3}}){GAP}(\d{{1,3}})(?:$|{GAP})")
VALUE_FIRST = re.compile(rf"(?P<value>\d+)(?:\.0+|[.)])?{GAP}(?:-+>? +)?(?P<name>.+)")
VALUE_LAST = re.compile(rf"(?P<name>.+?){GAP}(?P<value>\d+)")
NAME = re.compile(r"[^\W\d_].*|[\w<(].*[^\W\d_].*")
HEADER = re.compile(
    r"(?:(?:class(?:es)?|labels?|names?|categor(?:y|ies)|ids?|idx|index|values?|numbers?|pixel"
    r"|colou?rs?|hex|rgb|[rgb](?=\W|$)|no\.)[\W_]*+)++",
    re.IGNORECASE,
)
TITLE = re.compile(r"\b(class(es)?|labels?|names?|categor(y|ies)|legend|ids?)\b|:$", re.IGNORECASE)
LONGEST_LINE = 300
VOC_ORDER = ["background", "aeroplane", "bicycle", "bird"]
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


class _Row(NamedTuple):
    line: int
    value: int | None
    name: str
    colour: str | None


def read(path: Path) -> tuple[Classes, set[int]]:
    """The classes in lines of `[VALUE] NAME [#RRGGBB]` or `NAME VALUE`, and the values to ignore.

    One line misread would shift every label, so whatever has two readings is refused.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8" if isinstance(error, ValueError) else reason(error).lower()
        raise UsageError(f"Cannot read {path}: {cause}.") from error

    def refuse(line: int, why: str) -> NoReturn:
        raise UsageError(
            f"{path}, line {line}: '{lines[line - 1][:60]}' {why}. "
            "Write one class a line, as in '1 sky'."
        )

    rows: list[_Row] = []
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_LINE or not line.replace("\t", "").replace("\xa0", "").isprintable():
            refuse(number, "is too long, or is not text")
        text = COMMENT.sub("", line).replace('"', "").replace("\xa0", " ").strip(SEPARATORS)
        # A lone 'label' or 'number' may be a class.
        is_header = HEADER.fullmatch(text) and text.lower() not in ("label", "number")
        if text and (rows or not is_header):
            rows.append(row := _row(number, text))
            if not NAME.fullmatch(row.name) or re.search(r"[][{}#=;\t]|^\d\S*,", row.name):
                refuse(number, "is not a value and a name")
            if row.value is None and len(rows) == 1 and TITLE.search(line.strip()):
                refuse(number, "may be a title or a class")
    kept = [row for row in rows if row.name.lower() not in NO_CLASS]
    if any(row.value is not None for row in kept):
        for row in rows:
            if row.value is None:
                refuse(row.line, "has no value, but other lines have one")
        # '7 road 0' may be an id and a training id; '0 type 1' and '1 type 2' are plain names.
        inner = [VALUE_FIRST.fullmatch(r.name) or VALUE_LAST.fullmatch(r.name) for r in kept]
        if len({fit["name"] for fit in inner if fit}) == len(kept) > 1:
            refuse(kept[0].line, "has two numbers")
    values: dict[int, _Row] = {}
    names = set()
    for position, row in enumerate(rows):
        value = position if row.value is None else row.value
        if value in values or key(row.name) in names:
            refuse(row.line, "uses a value or a name twice")
        if value > 255:
            refuse(row.line, "has a value above 255")
        values[value] = row
        names |= {key(row.name)} - set(NO_CLASS)
    if not 2 <= len(kept) <= IGNORED:
        raise UsageError(f"{path} must list 2 to {IGNORED} classes, one a line, as in '1 sky'.")
    listed = [(value, row) for value, row in values.items() if row in kept]
    classes = (
        Class(row.name, row.colour or _colour(row.name, index), value)
        for index, (value, row) in enumerate(listed)
    )
    return tuple(classes), values.keys() - dict(listed).keys()


def _row(line: int, text: str) -> _Row:
    colour = None
    if fit := HEX_COLOUR.search(text):
        colour, text = f"#{fit[1].lower()}", text[: fit.start()]
    elif (fit := RGB_COLOUR.search(text)) and max(parts := [*map(int, fit.groups())]) < 256:
        rest = (text[: fit.start()], text[fit.end() :])
        if not all(rest) and not re.match(r"\d+\b", rest[1]):
            colour, text = f"#{bytes(parts).hex()}", "".join(rest)
    fit = VALUE_FIRST.fullmatch(text) or VALUE_LAST.fullmatch(text)
    name = (fit["name"] if fit else text).strip(SEPARATORS + "'")
    return _Row(line, int(fit["value"]) if fit else None, name, colour)


def named(names: Sequence[str]) -> Classes:
    if len(names) > IGNORED:
        raise ValueError(f"a mask holds at most {IGNORED} classes, not {len(names)}")
    return tuple(Class(name, _colour(name, index), index) for index, name in enumerate(names))


def renamed(classes: Classes, names: Sequence[str]) -> Classes:
    """`classes` if these are mostly their names, which data sets spell in several ways.

    SETR's authors record Pascal Context's names in VOC's order, but their labels are alphabetical.
    """
    if list(names[: len(VOC_ORDER)]) == VOC_ORDER and classes == published("pascal-context"):
        return classes
    same = sum(key(known.name) == key(name) for known, name in zip(classes, names, strict=True))
    return classes if same > 0.8 * len(classes) else named(names)


def key(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))


def split_partial(classes: Classes) -> tuple[Classes, dict[Class, list[int]]]:
    """The plain classes; and the partial labels, such as 'road or earth', with those they allow."""
    names = {key(entry.name) for entry in classes}
    parts = {entry: key(entry.name).split(" or ") for entry in classes}
    partial = [entry for entry in classes if parts[entry][1:] and names.issuperset(parts[entry])]
    plain = tuple(entry for entry in classes if entry not in partial)
    return plain, {entry: find(dict(enumerate(plain)), parts[entry]) for entry in partial}


def numbering_of(classes: Classes) -> str | None:
    """The published list that these are part of, by name and value, if 'unknown' is the rest."""
    listed = {(key(entry.name), entry.value) for entry in classes if key(entry.name) != UNKNOWN}
    fits = (n for n in PUBLISHED if listed <= {(key(c.name), c.value) for c in published(n)})
    return next(fits, None) if len(listed) < len(classes) else None


def numbered(classes: Classes, numbering: str | None) -> tuple[Classes, dict[int, Class]]:
    """The list that a model's masks index, and its own classes by their indices there."""
    if not numbering:
        return classes, dict(enumerate(classes))
    listed = dict(enumerate(published(numbering))) | {IGNORED: Class(UNKNOWN, "#000000", IGNORED)}
    indices = find(listed, [entry.name for entry in classes])
    return published(numbering), {index: listed[index] for index in indices}


def find(classes: Mapping[int, Class], names: Iterable[str]) -> list[int]:
    """The index of each name, whatever its letter case."""
    known = {key(entry.name): index for index, entry in classes.items()}
    for name in (names := [names] if isinstance(names, str) else list(names)):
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
