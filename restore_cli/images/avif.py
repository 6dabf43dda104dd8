"""AVIF. libavif does the pixels at any depth, and Pillow finds the EXIF and XMP.

No binding both writes more than 8 bits and takes metadata, so that is added to the file here.
"""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL.AvifImagePlugin import AvifImageFile

from restore_cli.errors import ImageError
from restore_cli.images import boxes, decode, heif
from restore_cli.images.boxes import box
from restore_cli.images.picture import Picture
from restore_cli.system import machine

SPEED = 6


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data, lost = file.read(), list[str]()
    meta = (top := boxes.top_level(data, lost)).get(b"meta", b"")
    properties = boxes.primary_properties(meta)
    width, height = struct.unpack(">4xII", dict(properties)[b"ispe"])
    request.check(width, height)
    try:
        image = AvifImageFile(io.BytesIO(data))
        info, frames = image.info, image.n_frames
    except Exception:  # Pillow fails on odd EXIF in many ways; other faults are met again below
        info, frames = {}, 1 + (b"avis" in data[:64])
        lost += ["unreadable EXIF or XMP"] if b"Exif" in meta or b"rdf+xml" in meta else []
    request.check(width, height, frames)
    # A file that was cut may be filled up with zeros, which would decode as picture.
    is_filled = top.get(b"mdat", b"").endswith(zeros := bytes(256))
    if is_filled and not lost and zeros not in info.get("exif", b"") + info.get("xmp", b""):
        raise ImageError(decode.TRUNCATED)
    pixels = imagecodecs.avif_decode(data, index=0, numthreads=machine.cpu_quota())
    for kind, body in properties:
        if kind == b"clap":
            pixels = _aperture(pixels, *struct.unpack(">IIIIiIiI", body))
        elif kind == b"irot":
            pixels = np.rot90(pixels, body[0] & 3)
        elif kind == b"imir":
            pixels = np.flip(pixels, body[0] & 1)
    # A grid has no coding parameters of its own, but its tiles' come first.
    coding = dict(properties).get(b"av1C") or meta.partition(b"av1C")[2]
    bits = 8 if pixels.itemsize == 1 else 12 if coding[2] & 0x20 else 10
    return heif.finish(pixels, bits, info, meta, lost)


def _aperture(pixels: np.ndarray, *fractions: int) -> np.ndarray:
    """The displayed part, from its width, its height and its centre's offset."""
    width, height, x, y = (a / b for a, b in zip(fractions[::2], fractions[1::2], strict=True))
    left, top = int((pixels.shape[1] - width) / 2 + x), int((len(pixels) - height) / 2 + y)
    part = pixels[max(top, 0) : top + round(height), max(left, 0) : left + round(width)]
    return part if part.size else pixels


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[bytes]:
    (pixels, bits), grey = heif.samples(picture, lost), picture.colour.shape[2] == 1
    if grey and quality:  # given one channel, imagecodecs ignores the quality
        pixels = np.ascontiguousarray(pixels[..., [0, 0, 0, 1][: pixels.shape[2] + 2]])
    primaries, transfer, matrix = heif.code_points(picture.metadata, lossless=not (quality or grey))
    coded = imagecodecs.avif_encode(
        pixels,
        min(quality, 99) if quality else 100,
        speed=SPEED,
        bitspersample=bits,
        pixelformat="yuv400" if grey else "yuv444",
        primaries=primaries,
        transfer=transfer,
        matrix=matrix,
        numthreads=machine.cpu_quota(),
    )
    yield _with_metadata(bytes(coded), picture)


def _with_metadata(coded: bytes, picture: Picture) -> bytes:
    """For libavif's own layout: the picture is item 1, and each item is one extent of `mdat`."""
    found, top = picture.metadata, dict(boxes.split(coded))
    meta, data = dict(boxes.split(top[b"meta"][4:])), top[b"mdat"]
    start = len(coded) - len(data)
    extents = [
        (n, at - start, size) for n, at, size in struct.iter_unpack(">H4xII", meta[b"iloc"][8:])
    ]
    entries, references = meta[b"iinf"][6:], meta.get(b"iref", bytes(4))
    block = found.exif_block(picture.size)
    for kind, body in (
        (b"Exif\0", block and bytes(4) + block),
        (b"mime\0application/rdf+xml\0", found.xmp),
    ):
        if body:
            extents.append((item := len(extents) + 1, len(data), len(body)))
            entries += box(b"infe", struct.pack(">B3xH2x", 2, item), kind)
            references += box(b"cdsc", struct.pack(">HHH", item, 1, 1))
            data += body
    meta[b"iinf"] = struct.pack(">4xH", len(extents)) + entries
    if len(references) > 4:
        meta[b"iref"] = references
    if found.icc:
        inner = dict(boxes.split(meta[b"iprp"]))
        links, index = bytearray(inner[b"ipma"]), len(list(boxes.split(inner[b"ipco"]))) + 1
        links.insert(11 + links[10], index)
        links[10] += 1
        properties = box(b"ipco", inner[b"ipco"], box(b"colr", b"prof", found.icc))
        meta[b"iprp"] = properties + box(b"ipma", bytes(links))

    def header(start: int) -> bytes:
        places = (struct.pack(">H2xHII", n, 1, start + at, size) for n, at, size in extents)
        meta[b"iloc"] = meta[b"iloc"][:6] + len(extents).to_bytes(2) + b"".join(places)
        inside = (box(kind, body) for kind, body in meta.items())
        return box(b"ftyp", top[b"ftyp"]) + box(b"meta", bytes(4), *inside)

    return header(len(header(0)) + 8) + box(b"mdat", data)
