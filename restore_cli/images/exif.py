"""TIFF directories, which is what EXIF is, with every tag in the type that the file gave it.

Pillow's reader blanks tags whose data overlap, and its writer guesses types and fails on odd ones.
"""

import io
import struct
from collections.abc import Container
from typing import Any, BinaryIO, NamedTuple

from PIL.ExifTags import IFD, Base
from PIL.TiffTags import ASCII, BYTE, DOUBLE, LONG, RATIONAL, SHORT, SIGNED_RATIONAL, UNDEFINED

PREFIX = b"Exif\0\0"
CODES = dict(enumerate("BsHIIbshiifdI", 1)) | {BYTE: "s", 16: "Q", 17: "q", 18: "Q"}
FRACTIONS = (RATIONAL, SIGNED_RATIONAL)
CHILDREN: dict[int | None, tuple[int, ...]] = {
    None: (IFD.Exif, IFD.GPSInfo),
    IFD.Exif: (IFD.Interop,),
}
MOST_TAGS = 4096
LARGEST_TAG = 64 << 20
FURTHEST_MAKER_NOTE = 16_384


class Tag(NamedTuple):
    type: int
    value: Any
    """Bytes, a `Directory`, or a tuple of numbers with two for each fraction."""
    offset: int = 0


Directory = dict[int, Tag]


def shorts(*values: int) -> Tag:
    return Tag(SHORT, values)


def longs(*values: int) -> Tag:
    return Tag(LONG, values)


def doubles(*values: float) -> Tag:
    return Tag(DOUBLE, values)


def text(value: str) -> Tag:
    return Tag(ASCII, value.encode() + b"\0")


def blob(value: bytes) -> Tag:
    return Tag(UNDEFINED, value)


def fraction(value: float) -> Tag:
    denominator = max(1, min(1_000_000, int(2**31 / max(value, 1))))
    return Tag(RATIONAL, (min(round(value * denominator), 2**32 - 1), denominator))


def number(tags: Directory, code: int, default: float = 0) -> float:
    tag = tags.get(code)
    if tag is None or not isinstance(tag.value, tuple) or not tag.value:
        return default
    if tag.type in FRACTIONS:
        return tag.value[0] / tag.value[1] if tag.value[1] else default
    return tag.value[0]


def content(tags: Directory, code: int) -> bytes:
    return tag.value if (tag := tags.get(code)) and isinstance(tag.value, bytes) else b""


def child(tags: Directory, code: int) -> Directory:
    return tag.value if (tag := tags.get(code)) and isinstance(tag.value, dict) else {}


class Reader:
    """Takes what can be read, and sets `damaged` for the rest."""

    def __init__(self, file: BinaryIO, *, big: bool = False) -> None:
        self.file, self.big, self.damaged = file, big, False
        self.size = self.file.seek(0, io.SEEK_END)
        self.budget = 4 * min(self.size, LARGEST_TAG)  # tags may all point to the same data
        self.order = ">" if self._bytes(0, min(2, self.size)) == b"MM" else "<"

    def directory(
        self, offset: int | None = None, wanted: Container[int] | None = None, of: int | None = None
    ) -> Directory:
        """The one at `offset`, or else the first, with its Exif and GPS directories nested."""
        counter, layout = ("Q", "HHQ8s") if self.big else ("H", "HHI4s")
        tags: Directory = {}
        try:
            offset = self._unpack("I", 4)[0] if offset is None else offset
            count, start = self._unpack(counter, offset)[0], offset + struct.calcsize(counter)
            for index in range(min(count, MOST_TAGS)):
                code, *entry = self._unpack(layout, start + index * (20 if self.big else 12))
                if (wanted is None or code in wanted) and (tag := self._tag(*entry)):
                    if code in CHILDREN.get(of, ()):
                        at = int(number({code: tag}, code))
                        tag = Tag(LONG, self.directory(at, of=code) if at > 0 else {})
                    if tag.value:
                        tags.setdefault(code, tag)
        except (EOFError, ValueError, OverflowError):
            self.damaged = True
        return tags

    def _tag(self, kind: int, count: int, inline: bytes) -> Tag | None:
        if not count:
            return None
        try:
            code, count = CODES[kind], count * (2 if kind in FRACTIONS else 1)
            size, offset = count * struct.calcsize(code), 0
            if size > len(inline):
                offset = int.from_bytes(inline, "big" if self.order == ">" else "little")
                inline = self._bytes(offset, size)
        except (KeyError, EOFError):
            self.damaged = True
            return None
        values = struct.unpack(f"{self.order}{count}{code}", inline[:size])
        return Tag(kind, values[0] if code == "s" else values, offset)

    def _unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        layout = self.order + layout
        return struct.unpack(layout, self._bytes(offset, struct.calcsize(layout)))

    def _bytes(self, offset: int, size: int) -> bytes:
        if offset + size > self.size or size > self.budget:
            raise EOFError
        self.budget -= size
        self.file.seek(offset)
        return self.file.read(size)


def parse(block: bytes | None, lost: list[str]) -> dict[str, Any]:
    """An EXIF block as fields of `Metadata`."""
    if not block:
        return {}
    reader = Reader(io.BytesIO(block.removeprefix(PREFIX).removeprefix(PREFIX)))
    tags = reader.directory()
    if reader.damaged:
        lost.append("unreadable EXIF tags")
    return {"exif": tags, "byte_order": reader.order}


def packed(tag: Tag, order: str) -> bytes:
    if isinstance(tag.value, bytes):
        return tag.value
    return struct.pack(f"{order}{len(tag.value)}{CODES[tag.type]}", *tag.value)


def serialise(tags: Directory, order: str) -> bytes:
    """A TIFF header and one directory, of even length.

    The maker note goes back to its old offset, because many point to absolute places.
    """
    out = bytearray((b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8))
    note = child(tags, IFD.Exif).get(Base.MakerNote)
    pinned = note and 16 + 12 * len(tags) <= note.offset < FURTHEST_MAKER_NOTE
    if not (note and pinned and isinstance(note.value, bytes)):
        note = None

    def place(data: bytes) -> int:
        if note and len(out) <= note.offset < len(out) + len(data) + 1:
            out.extend(bytes(note.offset - len(out)) + note.value)
        out.extend(bytes(len(out) % 2) + data)
        return len(out) - len(data)

    def write(directory: Directory) -> int:
        start = place(bytes(6 + 12 * len(directory)))
        table = struct.pack(f"{order}H", len(directory))
        for code, tag in sorted(directory.items()):
            if isinstance(tag.value, dict):
                tag = longs(write(tag.value))
            data, count = packed(tag, order), len(tag.value) // (2 if tag.type in FRACTIONS else 1)
            if len(data) > 4:
                data = struct.pack(f"{order}I", tag.offset if tag is note else place(data))
            table += struct.pack(f"{order}HHI4s", code, tag.type, count, data)
        out[start : start + len(table)] = table
        return start

    struct.pack_into(f"{order}I", out, 4, write(tags))
    if note and len(out) <= note.offset:
        out.extend(bytes(note.offset - len(out)) + note.value)
    return bytes(out + bytes(len(out) % 2))
