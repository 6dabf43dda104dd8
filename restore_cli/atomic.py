"""Writes that leave either the whole file or nothing under its name."""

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
    if path.exists() and not path.is_file():  # /dev/null or a pipe must not be renamed over
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".restore-{secrets.token_hex(6)}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def obstacle(path: Path) -> str | None:
    """Why no file could be made at `path`, found out by trying and leaving nothing behind."""
    try:
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return reason(error).lower()
    return None
