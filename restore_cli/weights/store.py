"""Catalogue entry -> verified file on disk. Imports torch only for its old format."""

import contextlib
import glob
import hashlib
import pickle
import re
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from filelock import FileLock

from restore_cli import settings
from restore_cli.errors import CheckpointError, DownloadError, UsageError, reason
from restore_cli.events import Listener
from restore_cli.system import atomic
from restore_cli.weights import sources
from restore_cli.weights.catalog import Entry, Source

Check = Callable[[Path], object]


class Receipt(msgspec.Struct):
    """Kept beside a download, so that it is hashed again only when it has changed."""

    sha256: str = ""
    stamp: list[int] = msgspec.field(default_factory=list)
    address: str | None = None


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


def check_whole(path: Path) -> None:
    """A server need not say how long a file is, but the file itself does."""
    is_safetensors = container(path) == "safetensors"
    try:
        with path.open("rb") as file:
            head = file.read(8)
            if is_safetensors:  # its own reader would import NumPy
                tensors = msgspec.json.decode(file.read(int.from_bytes(head, "little")))
                tensors.pop("__metadata__", None)
                end = max(tensor["data_offsets"][1] for tensor in tensors.values())
                if file.tell() + end != path.stat().st_size:
                    raise EOFError
                return
            if head.startswith(b"PK"):
                return zipfile.ZipFile(file).close()
        from restore_cli.weights import pickles  # only loading measures torch's old format

        with contextlib.suppress(pickle.UnpicklingError):
            pickles.load(path)
    except Exception as error:  # each reader has its own errors
        raise CheckpointError(f"{path} is cut short or damaged.") from error


def trusted(entry: Entry) -> list[Source]:
    """The sources that are used unasked."""
    return [s for s in entry.sources if not s.mirror or s.sha256 or entry.sha256]


def expected_sha256(entry: Entry, source: Source) -> str:
    """As much as is known of the hash of this source's file: all, nothing, or the eight digits
    that end a name in the style of OpenMMLab and torch.hub. Eight decimal digits may be a date."""
    address = urlsplit(source.url or "")
    suffix = re.search(r"-([0-9a-f]{8})\.pth$", address.path)
    is_hash = suffix and (not suffix[1].isdigit() or address.netloc.endswith("openmmlab.com"))
    return (source.sha256 or entry.sha256 or (suffix[1] if suffix and is_hash else "")).lower()


def fetch(
    entry: Entry, listener: Listener, *, offline: bool = False, check: Check = container
) -> Path:
    """The entry's file, downloaded if need be. A download with no known hash must pass `check`."""
    if not entry.path.exists():
        if entry.folder:
            raise CheckpointError(f"The file of {entry}, {entry.path}, does not exist.")
        for source in entry.sources if entry.sha256 else ():
            path = sources.in_hub_cache(source, entry.file)
            if path and sha256(path) == str(entry.sha256).lower():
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
    receipt = _receipt(entry)
    if receipt.stamp == _stamp(entry.path):
        _compare(entry, receipt.sha256, receipt)  # the catalogue may have changed
    elif entry.sha256 or not entry.folder:
        verify(entry, check)
    return entry.path


def verify(entry: Entry, check: Check = container) -> str:
    """Hash the file anew, and say what it was compared with."""
    digest, receipt = sha256(entry.path), _receipt(entry)
    matched = _compare(entry, digest, receipt)
    if matched != digest:
        try:
            check_whole(entry.path)
            if not receipt.sha256:
                check(entry.path)
        except CheckpointError as error:
            raise CheckpointError(f"{error}{advice(entry)}") from error
    _remember(entry, digest, receipt.address if digest == receipt.sha256 else None)
    if matched:
        return f"matches the catalogue's SHA-256{'' if matched == digest else ' prefix'}"
    return "matches the first copy's SHA-256" if receipt.sha256 else "has no known SHA-256"


def known_sha256(entry: Entry) -> str:
    """Of a file that `fetch` has returned, without reading a gigabyte again."""
    receipt = _receipt(entry)
    if entry.path.exists() and receipt.stamp == _stamp(entry.path):
        return receipt.sha256
    is_certain = entry.sha256 and (entry.folder or not entry.path.exists())
    return str(entry.sha256).lower() if is_certain else sha256(entry.path)


def advice(entry: Entry) -> str:
    """The sentence that follows the news of a bad file."""
    return "" if entry.folder else f" Run 'restore models remove {entry}' to get it anew."


def remove(entry: Entry) -> bool:
    """Delete the download, whole or partial. False if there was no whole one."""
    if entry.folder:
        raise UsageError(f"{entry} is not a download, so it is not removed.")
    existed = entry.path.exists() or bool(_rejected(entry))
    for path in (entry.path, _beside(entry, "json"), *_rejected(entry)):
        path.unlink(missing_ok=True)
    shutil.rmtree(_beside(entry, "partial"), ignore_errors=True)
    return existed


def _compare(entry: Entry, digest: str, receipt: Receipt) -> str:
    """The hash or prefix of the catalogue's that `digest` matches, or "" if none applies.

    The file may be that of any source, unless it is known which one it came from.
    """
    origin = [s for s in entry.sources if sources.address(s, entry.file) == receipt.address]
    origin = origin if digest == receipt.sha256 else []
    allowed = [expected_sha256(entry, source) for source in origin or entry.sources]
    if all(expected_sha256(entry, source) for source in trusted(entry)):
        allowed = list(filter(None, allowed))  # an unhashed mirror does not undo the others' hashes
    allowed = [*allowed, entry.sha256.lower()] if entry.sha256 else allowed or [""]
    matched = max(filter(digest.startswith, allowed), key=len, default=None)
    if matched == digest or (matched is not None and receipt.sha256 in ("", digest)):
        return matched
    expected = allowed[0] if matched is None else receipt.sha256
    raise CheckpointError(
        f"{entry.path} has the SHA-256 {digest[:12]}, not {expected[:12]}.{advice(entry)}"
    )


def _download(entry: Entry, listener: Listener, check: Check) -> None:
    failures = []
    for source, obstacle in sources.probe(trusted(entry), entry.file):
        if obstacle is None:
            try:
                return _download_from(source, entry, listener, check)
            except (DownloadError, CheckpointError) as error:
                obstacle = reason(error)
        failures.append(f"{sources.host(source)}: {obstacle}")
    raise DownloadError(_by_hand(entry, "; ".join(failures) or "its only sources are mirrors"))


def _download_from(source: Source, entry: Entry, listener: Listener, check: Check) -> None:
    """A whole file that fails only a check of ours is kept aside, and is tried again in place of
    a new download: the fault may be in the check."""
    address, expected = sources.address(source, entry.file), expected_sha256(entry, source)
    key = hashlib.sha256(address.encode()).hexdigest()[:8]
    folder, aside = _beside(entry, "partial") / key, _beside(entry, f"{key}.rejected")
    path = aside
    if not aside.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path = sources.download(source, entry.file, folder, partial(listener.download, str(entry)))
    digest, is_whole = sha256(path), False
    try:
        container(path)
        if digest != expected:
            if len(expected) == len(digest):
                raise CheckpointError(f"{path} has the wrong SHA-256")
            check_whole(path)
            is_whole = True
            if not digest.startswith(expected):
                raise CheckpointError(f"the SHA-256 of {path} does not start with {expected}")
            check(path)
    except CheckpointError as error:
        why = reason(error).replace(str(path), "what it sent")
        if is_whole:
            shutil.move(path, aside)
            why += f"; kept as {aside} until 'restore models remove {entry}'"
        else:
            path.unlink()
        shutil.rmtree(folder, ignore_errors=True)
        raise CheckpointError(why) from error
    path.replace(entry.path)
    _remember(entry, digest, address)
    for other in _rejected(entry):
        other.unlink()
    shutil.rmtree(folder.parent, ignore_errors=True)
    if digest != expected:
        listener.note(
            f"No SHA-256 is known for {entry}; this download's, {digest}, is now required."
        )


def _by_hand(entry: Entry, why: str) -> str:
    first, *others = entry.sources
    what = sources.address(first, entry.file)
    what = f"{entry.file} from {what}" if first.drive_folder else what
    if unused := [sources.address(s, entry.file) for s in others if s not in trusted(entry)]:
        what += f" or, if you trust it, the unverified mirror {' or '.join(unused)}"
    return f"Cannot download {entry} ({why}). Fetch {what} and save it as {entry.path}"


def _rejected(entry: Entry) -> list[Path]:
    return list(entry.path.parent.glob(f"{glob.escape(entry.file)}.*.rejected"))


def _beside(entry: Entry, kind: str) -> Path:
    return entry.path.with_name(f"{entry.file}.{kind}")


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]  # `cp -p` keeps the first two


def _receipt(entry: Entry) -> Receipt:
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        if not entry.folder:
            return msgspec.json.decode(_beside(entry, "json").read_bytes(), type=Receipt)
    return Receipt()


def _remember(entry: Entry, digest: str, address: str | None) -> None:
    if not entry.folder:
        receipt = msgspec.json.encode(Receipt(digest, _stamp(entry.path), address))
        with contextlib.suppress(OSError):  # a read-only cache is hashed on each run instead
            atomic.write_text(_beside(entry, "json"), receipt.decode())
