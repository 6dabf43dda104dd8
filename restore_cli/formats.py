"""File formats by extension, and finding the pictures in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from restore_cli.errors import UsageError, reason

MAX_MEGAPIXELS = 500.0

WRITABLE = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".heic", ".heif", ".hif"), "HEIF"),
    ".png": "PNG",
    ".webp": "WEBP",
    ".avif": "AVIF",
    ".bmp": "BMP",
}
CAMERA_RAW = {
    ".arw",
    ".cr2",
    ".cr3",
    ".dng",
    ".nef",
    ".nrw",
    ".orf",
    ".pef",
    ".raf",
    ".rw2",
    ".srw",
}
# Pictures that we cannot read count too: a folder's run reports them instead of leaving them out.
UNSUPPORTED = {".exr", ".jp2", ".jxl", ".pgm", ".pnm", ".ppm", ".psd", ".tga"}
PICTURES = {*WRITABLE, ".gif", *CAMERA_RAW, *UNSUPPORTED}


def format_of(extension: str) -> str:
    """The format that an extension (`.jpg`) or a name (`jpg`) stands for."""
    try:
        return WRITABLE["." + extension.lower().lstrip(".")]
    except KeyError:
        raise UsageError(
            f"Cannot write the format '{extension}'. Use jpg, png, tif, webp, avif, heic or bmp."
        ) from None


def walk(folder: Path, *, skip: Path | None = None) -> Iterator[str]:
    """The pictures below `folder`, as sorted relative names.

    Hidden files and folders are passed over, and so is `skip`. Links to folders are followed,
    but no folder is visited twice, and a link into the tree itself never wins over the real name.
    """
    root = folder.resolve()
    seen = {skip.resolve()} if skip and skip.resolve() != root else set()

    def fail(error: OSError) -> None:
        raise UsageError(f"Cannot list {error.filename}: {reason(error)}.")

    for parent, folders, files in os.walk(folder, followlinks=True, onerror=fail):
        real, relative = Path(parent).resolve(), Path(parent).relative_to(folder)
        aliased = real != root / relative and (real.is_relative_to(root) or real in root.parents)
        if aliased or real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = f"{relative.as_posix()}/" if relative.parts else ""
        for name in sorted(files):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in PICTURES:
                yield prefix + name
