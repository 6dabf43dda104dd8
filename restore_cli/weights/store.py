"""Catalogue entry -> verified file on disk. Does not import torch."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from restore_cli import settings
from restore_cli.errors import CheckpointError, DownloadError, UsageError, reason
from restore_cli.events import Listener
from restore_cli.system import atomic
from restore_cli.weights import sources
from restore_cli.weights.catalog import Entry, Source


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def container(path: Path) -> str:
    """`safetensors` or `torch`, by the first bytes."""
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] == b"{":
        return "safetensors"
    if head.startswith((b"PK", b"\x80")):
        return "torch"
    what = "a web page" if head.lstrip().startswith(b"<") else "not a weights file"
    raise CheckpointError(f"{path} is {what if head else 'empty'}.")


def trusted(entry: Entry) -> list[Source]:
    """The sources that are used unasked."""
    return [s for s in entry.sources if not s.mirror or s.sha256 or entry.sha256]


def fetch(
    entry: Entry,
    listener: Listener,
    *,
    offline: bool = False,
    check: Callable[[Path], object] = container,
) -> Path:
    """The entry's file, downloaded if need be. A download with no known hash must pass `check`."""
    if not entry.path.exists():
        if entry.folder:
            raise CheckpointError(f"The file of {entry}, {entry.path}, does not exist.")
        for source in entry.sources if entry.sha256 else ():
            if (path := sources.in_hub_cache(source, entry.file)) and sha256(path) == entry.sha256:
                return path
        if offline or settings.offline():
            raise DownloadError(_by_hand(entry, "offline mode is on"))
        try:
            entry.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(_beside(entry, "lock")):
                if not entry.path.exists():  # unless another process got it while we waited
                    _download(entry, listener, check)
        except OSError as error:
            raise DownloadError(
                f"Cannot store {entry} in {entry.path.parent}: {reason(error).lower()}. "
                "Set RESTORE_CACHE to a folder that can be written."
            ) from error
    if not entry.builtin and _remembered(entry).get("stamp") != _stamp(entry.path):
        verify(entry, check)
    return entry.path


def verify(entry: Entry, check: Callable[[Path], object] = container) -> str:
    """Hash the file anew, and say what it was compared with."""
    digest = sha256(entry.path)
    expected = entry.sha256 or _remembered(entry).get("sha256")
    if expected and digest != expected.lower():
        raise CheckpointError(
            f"{entry.path} has the SHA-256 {digest[:12]}, not {expected[:12]}.{advice(entry)}"
        )
    if not expected:
        check(entry.path)
    _remember(entry, digest)
    if entry.sha256:
        return "matches the catalogue's SHA-256"
    return "matches the first copy's SHA-256" if expected else "has no known SHA-256"


def known_sha256(entry: Entry) -> str:
    """Of a file that `fetch` has returned, without reading a gigabyte again."""
    return entry.sha256 or _remembered(entry).get("sha256") or sha256(entry.path)


def advice(entry: Entry) -> str:
    """The sentence that follows the news of a bad file."""
    return "" if entry.folder else f" Run 'restore models remove {entry}' to get it anew."


def remove(entry: Entry) -> bool:
    """Delete the download, whole or partial. False if there was no whole one."""
    if entry.folder:
        raise UsageError(f"{entry} is not a download, so it is not removed.")
    existed = entry.path.exists()
    entry.path.unlink(missing_ok=True)
    _beside(entry, "json").unlink(missing_ok=True)
    shutil.rmtree(_beside(entry, "partial"), ignore_errors=True)
    return existed


def _download(entry: Entry, listener: Listener, check: Callable[[Path], object]) -> None:
    failures = []
    for source, obstacle in sources.knock(trusted(entry), entry.file):
        if obstacle is None:
            try:
                return _download_from(source, entry, listener, check)
            except (DownloadError, CheckpointError) as error:
                obstacle = reason(error)
        failures.append(f"{sources.host(source)}: {obstacle}")
    raise DownloadError(_by_hand(entry, "; ".join(failures) or "its only sources are mirrors"))


def _download_from(
    source: Source, entry: Entry, listener: Listener, check: Callable[[Path], object]
) -> None:
    folder = _beside(entry, "partial") / str(entry.sources.index(source))
    folder.mkdir(parents=True, exist_ok=True)
    path = sources.download(source, entry.file, folder, partial(listener.download, str(entry)))
    digest, expected = sha256(path), source.sha256 or entry.sha256
    try:
        container(path)
        if expected and digest != expected.lower():
            raise CheckpointError(f"{path} has the wrong SHA-256")
        if not expected:
            check(path)
    except CheckpointError as error:
        shutil.rmtree(folder)
        raise CheckpointError(str(error).replace(str(path), "what it sent")) from error
    path.replace(entry.path)
    _remember(entry, digest)
    shutil.rmtree(folder.parent)
    if not expected:
        listener.note(
            f"No SHA-256 is known for {entry}; this download's, {digest}, is now required."
        )


def _by_hand(entry: Entry, why: str) -> str:
    address = sources.address(entry.sources[0], entry.file)
    what = f"{entry.file} from {address}" if entry.sources[0].drive_folder else address
    return f"Cannot download {entry} ({why}). Fetch {what} and save it as {entry.path}"


def _beside(entry: Entry, kind: str) -> Path:
    return entry.path.with_name(f"{entry.file}.{kind}")


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def _remembered(entry: Entry) -> dict[str, Any]:
    try:
        return {} if entry.folder else json.loads(_beside(entry, "json").read_bytes())
    except (OSError, ValueError):
        return {}


def _remember(entry: Entry, digest: str) -> None:
    if not entry.folder:
        record = {"sha256": digest, "stamp": _stamp(entry.path)}
        with contextlib.suppress(OSError):  # a read-only cache is hashed on each run instead
            atomic.write_text(_beside(entry, "json"), json.dumps(record))
