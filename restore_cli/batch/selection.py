"""Which files a run takes: lists of names, patterns and shards."""

import hashlib
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from io import BytesIO
from typing import BinaryIO, NamedTuple

from restore_cli.errors import UsageError, reason
from restore_cli.system.atomic import STREAM

LONGEST_STREAM = 2 << 30


class Shard(NamedTuple):
    part: int = 0
    parts: int = 1

    def holds(self, name: str) -> bool:
        """By the name alone, so that files that come or go move no other to another shard."""
        if self.parts == 1:
            return True
        digest = hashlib.sha256(os.fsencode(name)).digest()
        return int.from_bytes(digest[:8]) % self.parts == self.part % self.parts


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern fits the file or a folder above it, in any case. A pattern with a slash
    inside is matched against the path from its start, and any other against each part."""
    for pattern in patterns:
        parts = name.lower().split("/")
        if "/" in (pattern := pattern.lower().rstrip("/")):
            parts = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        pattern = pattern.removeprefix("./").removeprefix("**/")
        if any(part == pattern or fnmatchcase(part, pattern) for part in parts):
            return True
    return False


def read_stream(file: BinaryIO) -> bytes:
    """All of it, unless it seems to have no end."""
    data = BytesIO()
    while data.write(file.read(1 << 20)):
        if data.tell() > LONGEST_STREAM:
            raise OSError(f"over the limit of {LONGEST_STREAM >> 30} GiB for a stream")
    return data.getvalue()


def read_list(source: str) -> list[str]:
    """The names in a file or on stdin: NUL-separated if there is a NUL, else one a line."""
    try:
        if source == STREAM:
            data = read_stream(sys.stdin.buffer)
        else:
            with open(source, "rb") as file:
                data = read_stream(file)
    except OSError as error:
        raise UsageError(f"Cannot read the list {source}: {reason(error).lower()}.") from error
    data = data.removeprefix(b"\xef\xbb\xbf")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"The list {source} is UTF-16; save it as UTF-8.")
    names = map(os.fsdecode, data.split(b"\0") if b"\0" in data else data.splitlines())
    return [os.path.join(os.curdir, name) if name == STREAM else name for name in names if name]
