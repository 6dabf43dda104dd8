"""The errors a caller may want to catch. Each message is one line, fit to show as it is."""

import difflib
import os
from collections.abc import Iterable


class RestoreError(Exception):
    """Something expected went wrong."""


class UsageError(RestoreError):
    """The request itself is wrong: a name, an option or a combination of them."""


class ImageError(RestoreError):
    """One picture cannot be read, restored or written."""


class WriteError(RestoreError):
    """One of a command's outputs cannot be written."""


class OutputExistsError(WriteError):
    """A file has taken an output's name since the command began."""


class CheckpointError(RestoreError):
    """A weights file is damaged or holds no network that we know."""


class CompileError(RestoreError):
    """The CPU kernels cannot be built on this machine."""


class DownloadError(RestoreError):
    """A checkpoint is not on disk and cannot be fetched."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or lists them all if none is near."""
    known = list(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def reason(error: BaseException) -> str:
    """The cause of a library's exception in a few words, on one line."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")


def describe(error: BaseException) -> str:
    """One line for any error, ours or not."""
    if isinstance(error, RestoreError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError):
        cause = reason(error).lower()
        return f"{error.filename}: {cause}" if error.filename else cause
    return f"unexpected {type(error).__name__}: {reason(error)} (RESTORE_DEBUG=1 shows where)"


def debugging() -> bool:
    return os.environ.get("RESTORE_DEBUG", "") not in ("", "0")
