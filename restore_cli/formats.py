"""The table of file formats, and finding the pictures in a folder."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from restore_cli.errors import ImageError, UsageError, reason

MAX_MEGAPIXELS = 500.0


class Format(NamedTuple):
    extensions: str
    signature: bytes
    """A pattern for the first bytes of a file."""
    module: str
    """In `restore_cli.images`; it has `read` and, unless `written_as` is set, `encode`."""
    types: str = "uint8"
    """The number types that are written, the deepest integer last. Empty for all."""
    alpha: bool = True
    longest_side: int = 2**31 - 1
    metadata: str = "icc exif xmp dpi"
    """The fields of `Metadata` that it holds."""
    written_as: str | None = None
    """For a format that is only read: the extension that its results get."""


FORMATS = {
    "JPEG": Format(
        ".jpg .jpeg .jpe .jfif",
        rb"\xff\xd8\xff",
        "jpeg",
        alpha=False,
        longest_side=65_500,
        metadata="icc exif xmp dpi iptc comment",
    ),
    "PNG": Format(
        ".png",
        rb"\x89PNG",
        "png",
        "uint8 uint16",
        longest_side=1_000_000,
        metadata="icc cicp gamma chromaticities exif xmp dpi iptc text",
    ),
    "RAW": Format(
        ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef .raf "
        ".rw2 .rwl .sr2 .srf .srw",
        rb"II\*\0....CR|II....HEAPCCDR|....ftypcrx|FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|\0MRM",
        "raw",
        written_as=".tif",
    ),
    "TIFF": Format(
        ".tif .tiff",
        rb"II[*+]\0|MM\0[*+]",
        "tiff",
        types="",
        metadata="icc exif xmp dpi iptc geo calibration nodata",
    ),
    "WEBP": Format(".webp", rb"RIFF....WEBP", "webp", longest_side=16_383),
    "AVIF": Format(
        ".avif",
        rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,8}avi[fs])",
        "avif",
        "uint8 uint16",
        longest_side=32_768,
        metadata="icc cicp exif xmp dpi",
    ),
    "HEIF": Format(
        ".heic .heif .hif",
        rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
        "heif",
        "uint8 uint16",
        longest_side=32_768,
        metadata="icc cicp exif xmp dpi",
    ),
    "JXL": Format(
        ".jxl",
        rb"\xff\x0a|\0\0\0\x0cJXL ",
        "jxl",
        "uint8 float32 uint16",
        longest_side=2**30,
        metadata="icc cicp exif xmp dpi",
    ),
    "BMP": Format(".bmp", rb"BM.{12}[\x0c-\x7c]\0\0\0", "bmp", alpha=False, metadata="dpi"),
    "GIF": Format(".gif", rb"GIF8[79]a", "gif", written_as=".png"),
}
READABLE = {ext: name for name, row in FORMATS.items() for ext in row.extensions.split()}
WRITABLE = {ext: name for ext, name in READABLE.items() if not FORMATS[name].written_as}
# Pictures that we cannot read count too: a folder's run reports them instead of leaving them out.
UNSUPPORTED = {".exr", ".jp2", ".pgm", ".pnm", ".ppm", ".psd", ".tga"}
PICTURES = {*READABLE, *UNSUPPORTED}


def identify(head: bytes) -> str | None:
    """The format of a file that starts with these bytes; 64 are enough."""
    found = (name for name, row in FORMATS.items() if re.match(row.signature, head, re.DOTALL))
    return next(found, None)


def format_of(extension: str) -> str:
    """The format that an extension (`.jpg`) or a name (`jpg`) stands for."""
    try:
        return WRITABLE["." + extension.lower().lstrip(".")]
    except KeyError:
        *names, last = (row.extensions.split()[0] for row in FORMATS.values() if not row.written_as)
        choices = f"{', '.join(names)} or {last}".replace(".", "")
        raise UsageError(f"Cannot write the format '{extension}'. Use {choices}.") from None


def check_installed(kind: str) -> None:
    if kind == "HEIF" and not find_spec("pillow_heif"):
        raise ImageError("HEIC needs an extra package: pip install pillow-heif")


def default_format(source: str | None) -> str:
    """The format of a result when none is named, from the format of its input."""
    return WRITABLE.get(FORMATS[source].written_as or "", source) if source else "PNG"


def default_extension(extension: str) -> str:
    """The extension of a result when no format is named: the input's own, if it can be written."""
    kind = default_format(source := READABLE.get(extension.lower()))
    return extension if kind == source else FORMATS[kind].extensions.split()[0]


def check_writable(kind: str, size: tuple[int, int]) -> None:
    """Raise now what would stop a picture of this (width, height) from being written later."""
    check_installed(kind)
    if max(size) > (longest := FORMATS[kind].longest_side):
        raise ImageError(
            f"{kind} holds at most {longest} pixels a side, not {max(size)}; write PNG or TIFF"
        )


class Entry(NamedTuple):
    name: str
    """Relative to the folder, with forward slashes."""
    kind: Literal["picture", "other", "unreadable"]
    """`other`: another kind of file, a pipe or a device. `unreadable`: a folder."""
    error: str | None = None


def scan(folder: Path, *, skip: Path | None = None) -> Iterator[Entry]:
    """Everything below `folder`, sorted, with each folder's files before its subfolders.

    Hidden files and folders are passed over, and so is `skip`. Links to folders are followed,
    but no folder is visited twice, and a link into the tree itself never wins over the real name.
    """
    root = os.path.realpath(folder)
    seen = {os.path.realpath(skip)} - {root} if skip else set()
    pending = [("", root)]  # a stack, because a tree may be deeper than Python recurses
    while pending:
        prefix, real = pending.pop()
        if real in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(os.path.join(folder, prefix)) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise UsageError(f"Cannot list {folder}: {reason(error).lower()}.") from error
            yield Entry(prefix[:-1], "unreadable", reason(error).lower())
            continue
        folders = []
        for entry in entries:
            if entry.name.startswith("."):
                continue
            name, kind = prefix + entry.name, _kind(entry)
            if kind != "folder":
                yield Entry(name, kind)
            elif not entry.is_symlink():
                folders.append((f"{name}/", os.path.join(real, entry.name)))
            elif not _are_nested(target := os.path.realpath(entry), root):
                folders.append((f"{name}/", target))
        pending += reversed(folders)


def _kind(entry: os.DirEntry[str]) -> Literal["picture", "other", "folder"]:
    named = os.path.splitext(entry.name)[1].lower() in PICTURES
    try:
        if entry.is_dir():
            return "folder"
        # A broken link counts as a picture, so that reading it reports the fault.
        return "picture" if named and (entry.is_file() or not os.path.exists(entry)) else "other"
    except OSError:
        return "picture" if named else "other"


def _are_nested(one: str, other: str) -> bool:
    return Path(one).is_relative_to(other) or Path(other).is_relative_to(one)


def walk(folder: Path, *, skip: Path | None = None) -> Iterator[str]:
    """The names of the pictures that `scan` finds, for callers that need all of them or none."""
    for name, kind, error in scan(folder, skip=skip):
        if kind == "picture":
            yield name
        elif error and name != "lost+found":
            raise UsageError(f"Cannot list {folder / name}: {error}.")
