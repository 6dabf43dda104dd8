"""Writes that leave either the whole file or nothing under its name."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from restore_cli.errors import reason


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` when the block ends well, with ordinary permissions."""
    if _is_special(path):
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".restore-{secrets.token_hex(6)}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_special(path: Path) -> bool:
    """A device or a pipe, which must be written into and not renamed over."""
    return path.is_char_device() or path.is_fifo()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def obstacle(path: Path) -> str | None:
    """Why no file could be made at `path`, found out by trying and leaving nothing behind."""
    try:
        if _is_special(path):
            return None
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return reason(error).lower()
    return None
