"""The gate for every file that is written.

A file is whole or absent, is never one of the inputs, replaces another only when that was asked
for, and is no more readable than the files that it was made from or the one that it replaces.
"""

import filecmp
import io
import os
import re
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from restore_cli.errors import OutputExistsError, UsageError, WriteError, reason

FilePath = str | os.PathLike[str]
STREAM = "-"
"""As a string, and not as a `Path`: stdin among inputs, stdout among outputs."""
DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(dev|proc/self)/fd/\d+")


class Gate:
    """The rules for one command's outputs. `inputs` are all the files that it reads."""

    def __init__(self, inputs: Iterable[FilePath] = (), *, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._inputs: dict[tuple[int, int], FilePath] = {}
        self.protect(inputs)

    def protect(self, inputs: Iterable[FilePath]) -> None:
        """Add inputs that became known later."""
        self._inputs.update((key, name) for name in inputs if (key := _identity(name)))

    def check(self, *paths: FilePath) -> None:
        """Raise a `UsageError`, before any work, for whatever would stop `open`."""
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise UsageError(f"The outputs {' and '.join(map(str, paths))} need different names.")
        for path in paths:
            taken = self.is_taken(path)
            if why := obstacle(path):
                raise UsageError(f"Cannot write {path}: {why}.")
            if taken and not self.overwrite:
                raise UsageError(f"{path} exists. Pass --overwrite to replace it.")

    def is_taken(self, path: FilePath) -> bool:
        """Whether writing `path` would replace something. Raises if that is an input."""
        if os.pardir in os.fspath(path):  # it may lead through a folder that is yet to be made
            path = path if os.path.exists(path) else os.path.realpath(path)
        key = _identity(1 if path == STREAM else path)
        # Numbers of deleted files are used again, and mean other files on other machines.
        if key and (source := self._inputs.get(key)) and _identity(source) == key:
            raise UsageError(f"The output {path} is the input {source}; choose another.")
        return key is not None and not is_stream(path)

    @contextmanager
    def open(self, path: FilePath, made_from: Sequence[FilePath] = ()) -> Iterator[BinaryIO]:
        """A file that takes the name `path` when the block ends well. Raises `WriteError`."""
        try:
            self.is_taken(path)
            with _writing(path, made_from, overwrite=self.overwrite) as file:
                yield file
        except FileExistsError as error:
            raise OutputExistsError(f"{path} exists; only --overwrite replaces it") from error
        except OSError as error:
            name = "stdout" if path == STREAM else path
            raise WriteError(f"cannot write {name}: {reason(error).lower()}") from error

    def write_text(self, path: FilePath, text: str, made_from: Sequence[FilePath] = ()) -> None:
        with self.open(path, made_from) as file:
            file.write(text.encode(errors="backslashreplace"))


def replacing(path: Path) -> AbstractContextManager[BinaryIO]:
    """For the cache and the Python API, which replace files unasked. Raises `OSError`."""
    return _writing(path, (), overwrite=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def obstacle(path: FilePath) -> str | None:
    """Why no file could be made at `path`, found out by trying and leaving nothing behind."""
    if is_stream(path):
        return None
    if os.path.isdir(path):
        return "it is a folder"
    try:
        nearest = next(filter(os.path.lexists, Path(os.path.realpath(path)).parents))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return reason(error).lower()
    return None


class _CheckedFile(io.FileIO):
    """Hides its descriptor, since encoders that get one ignore short writes to it, and remembers
    a failure, since others swallow it or raise something else."""

    failure: OSError | None = None

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise


@contextmanager
def _writing(
    path: FilePath, made_from: Sequence[FilePath], *, overwrite: bool
) -> Iterator[BinaryIO]:
    if is_stream(path):
        yield (whole := io.BytesIO())
        _send(path, whole.getbuffer())
        return
    if os.path.islink(path):  # it stays a link
        path = os.path.realpath(path)
    if not os.path.isdir(folder := os.path.dirname(path) or os.curdir):
        _make_folders(Path(path), made_from)
    partial = os.path.join(folder, f".restore-{secrets.token_hex(6)}.part")
    old = _stat(path) if overwrite else None
    sources = [found for found in (old, *map(_stat, made_from)) if found]
    try:
        raw = _CheckedFile(partial, "x", opener=lambda name, how: _create(name, how, sources, old))
        try:
            with io.BufferedWriter(raw) as file:
                yield file
        finally:
            if raw.failure:
                raise raw.failure
        os.replace(partial, path) if overwrite else _rename_if_free(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def _create(
    name: str, flags: int, sources: Sequence[os.stat_result], old: os.stat_result | None
) -> int:
    mode = _limited(old.st_mode if old else 0o666, sources)
    groups = {s.st_gid for s in sources if not s.st_mode & stat.S_IROTH and mode & stat.S_IRGRP}
    descriptor = os.open(name, flags, mode & ~stat.S_IRWXG if groups else mode)
    if os.name == "posix" and len(groups) <= 1 and (old or groups):
        with suppress(OSError):  # then it stays the more private
            if groups:  # a group's right to read holds for that group only
                os.fchown(descriptor, -1, *groups)
            granted = os.fstat(descriptor).st_mode | stat.S_IRGRP  # by the umask
            os.fchmod(descriptor, mode if old else mode & granted)
    return descriptor


def _limited(mode: int, sources: Iterable[os.stat_result]) -> int:
    """`mode`, less all rights of those who may not read every one of `sources`."""
    for source in sources:
        for read, rights in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
            if not source.st_mode & read:
                mode &= ~rights
    return mode & 0o777


def _make_folders(path: Path, made_from: Sequence[FilePath]) -> None:
    """Each is as private as the sources' folders at the same height above them."""
    missing = list(takewhile(lambda folder: not os.path.lexists(folder), path.parents))
    above = [Path(source).parents[:-1] for source in made_from]
    for height, folder in reversed(list(enumerate(missing))):
        mirrored = (_stat(parents[height]) for parents in above if height < len(parents))
        with suppress(FileExistsError):
            folder.mkdir(_limited(0o777, filter(None, mirrored)))


def _rename_if_free(partial: str, path: FilePath) -> None:
    try:
        try:
            os.link(partial, path)
        except OSError:  # FAT and many network drives have no hard links: claim the name first
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            try:
                os.replace(partial, path)
            except OSError:
                os.unlink(path)
                raise
    except FileExistsError:
        if not filecmp.cmp(partial, path, shallow=False):  # else the same work was done twice
            raise


def is_stream(path: FilePath) -> bool:
    """Whether it must be written into, and not renamed over."""
    if path == STREAM or DESCRIPTOR.fullmatch(os.fspath(path)):
        return True
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)


def _send(path: FilePath, data: memoryview) -> None:
    sys.stdout.flush()  # what was printed comes first
    if path != STREAM:
        with open(path, "ab") as file:
            file.write(data)
        return
    raw, before = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer), _stat(1)
    try:
        while data:
            data = data[raw.write(data) or 0 :]
    except OSError:
        if before:  # the shell's file: leave no half in it
            os.ftruncate(1, before.st_size)
        raise


def _stat(path: FilePath | int) -> os.stat_result | None:
    """Of a file or a folder only: a pipe's rights say nothing of what comes through it."""
    try:
        found = os.stat(0 if path == STREAM else path)
    except (OSError, ValueError):
        return None
    return found if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode) else None


def _identity(path: FilePath | int) -> tuple[int, int] | None:
    return (found.st_dev, found.st_ino) if (found := _stat(path)) else None
