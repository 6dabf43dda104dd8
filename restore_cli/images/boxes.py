"""The boxes of an ISO base media file, as far as the codecs' bindings leave them to us."""

import struct
from collections.abc import Iterator

from restore_cli.errors import ImageError
from restore_cli.images import decode


def box(kind: bytes, *parts: bytes) -> bytes:
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def split(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Type and body of each box. What follows the last one, if it is no box, is left out."""
    at = 0
    while at + 8 <= len(data):
        (size, kind), header = struct.unpack_from(">I4s", data, at), 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        size = size or len(data) - at
        if at + size > len(data) and kind in (b"meta", b"mdat", b"jxlc", b"jxlp"):
            raise ImageError(decode.TRUNCATED)
        if size < header or at + size > len(data):
            return
        yield kind, data[at + header : at + size]
        at += size


def top_level(data: bytes, lost: list[str]) -> dict[bytes, bytes]:
    """Of a whole, single file."""
    boxes: dict[bytes, bytes] = {}
    for kind, body in split(data):
        if kind == b"ftyp" and kind in boxes:
            raise ImageError(decode.SEVERAL)
        boxes.setdefault(kind, body)
    if b"mpvd" in boxes:
        lost.append("video")
    return boxes


def primary_properties(meta: bytes) -> list[tuple[bytes, bytes]]:
    """Those of the main picture, in the order in which they apply."""
    boxes = dict(split(meta[4:]))
    primary, inner = int.from_bytes(boxes[b"pitm"][4:]), dict(split(boxes[b"iprp"]))
    properties, links, at = list(split(inner[b"ipco"])), inner[b"ipma"], 8
    item_size, index_size = 4 if links[0] else 2, 2 if links[3] & 1 else 1
    while at < len(links):
        item, count = int.from_bytes(links[at : at + item_size]), links[at + item_size]
        start, at = at + item_size + 1, at + item_size + 1 + count * index_size
        if item == primary:
            indices = (links[i : i + index_size] for i in range(start, at, index_size))
            numbers = (int.from_bytes(index) % 2 ** (8 * index_size - 1) for index in indices)
            return [properties[number - 1] for number in numbers if number]
    return []
