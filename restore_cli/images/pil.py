"""PIL images to and from `Picture`."""

import io
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from restore_cli.images import decode, exif, metadata
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture

BAND_PIXELS = 1 << 20


def from_pil(image: Image.Image) -> Picture:
    image.load()
    info, lost, notes = image.info, list[str](), list[str]()
    block, packet, dpi = info.get("exif"), info.get("xmp"), info.get("dpi")
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        block = tags.tobytes() if (tags := image.getexif()) else None  # with the caller's edits
    if image.format in ("JPEG", "MPO", "TIFF") and not info.get("jfif_unit"):
        dpi = None  # Pillow's value is EXIF's, or else made up
    found = Metadata(
        **exif.parse(block, lost),
        icc=info.get("icc_profile") or None,
        gamma=1 / info["gamma"] if info.get("gamma") and "srgb" not in info else None,
        chromaticities=info.get("chromaticity"),
        xmp=packet.encode() if isinstance(packet, str) else packet,
        iptc=info.get("photoshop", {}).get(metadata.IPTC_RECORD),
        dpi=(float(dpi[0]), float(dpi[1])) if dpi and min(dpi) > 0 else None,
        comment=info["comment"] if isinstance(info.get("comment"), bytes) else None,
    )
    if image.mode == "CMYK":
        pixels, found, note = decode.from_cmyk(np.asarray(image), found)
        notes.append(note)
    elif image.mode == "LAB":
        pixels, found, note = decode.from_lab(np.asarray(image), found, signed=True)
        notes.append(note)
    elif image.mode == "F" or image.mode.startswith("I"):
        pixels = np.array(image)
        if image.mode != "F" and 0 <= pixels.min() <= pixels.max() <= 65535:
            pixels = pixels.astype(np.uint16)
    else:
        pixels = _eight_bits(image)
    return decode.finish(pixels, found, lost, notes=tuple(notes))


def _eight_bits(image: Image.Image) -> np.ndarray:
    """Band by band, because np.asarray(image) holds two more copies of the whole picture."""
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    step = max(1, BAND_PIXELS // image.width)
    for top in range(0, image.height, step):
        band = image.crop((0, top, image.width, min(top + step, image.height)))
        band = band if band.mode == mode else band.convert(mode)
        pixels[top : top + step] = np.atleast_3d(np.asarray(band))
    return pixels


def read(image: Image.Image, request: decode.Request) -> Picture:
    """A file that Pillow has opened but not decoded."""
    request.check(*image.size, getattr(image, "n_frames", 1))
    if request.indices and image.mode in ("P", "1"):
        return Picture(np.array(image, np.uint8)[..., None], format=decode.PALETTE)
    return from_pil(image)


def as_image(picture: Picture) -> Image.Image:
    """With the metadata in `info`."""
    pixels, found = picture.pixels, picture.metadata
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    block = found.exif_block(picture.size, with_dpi=False)
    given = {"icc_profile": found.icc, "exif": block and exif.PREFIX + block, "xmp": found.xmp}
    given |= {"dpi": found.dpi, "comment": found.comment}  # type: ignore[dict-item]
    image.info.update({key: value for key, value in given.items() if value})
    return image


def encode(picture: Picture, kind: str, **options: Any) -> memoryview:
    """In memory: given a real file, Pillow writes to its descriptor and misses short writes."""
    image = as_image(picture)
    image.save(file := io.BytesIO(), kind, **image.info | options)  # type: ignore[arg-type]
    return file.getbuffer()
