"""JPEG XL. imagecodecs has libjxl at every depth; the optional pylibjxl adds profiles."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import BinaryIO

import imagecodecs
import numpy as np

from restore_cli.errors import ImageError
from restore_cli.images import boxes, colour, decode, exif, jxl_header
from restore_cli.images.boxes import box
from restore_cli.images.picture import Picture, convert_depth, rescale_bits
from restore_cli.system import machine

SIGNATURE = box(b"JXL ", b"\r\n\x87\n")
EFFORT = 3
LARGEST_BOX = 1 << 24
HAS_PROFILES = find_spec("pylibjxl") is not None


def _split(data: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """The codestream, and the other boxes."""
    if not data.startswith(SIGNATURE):
        return data, {}
    parts, others = [], dict[bytes, bytes]()
    for kind, body in boxes.split(data):
        if kind in (b"jxlc", b"jxlp"):
            parts.append(body[4:] if kind == b"jxlp" else body)
        elif kind == b"brob" and body[:4] in (b"Exif", b"xml ") and body[:4] not in others:
            others[body[:4]] = b"unreadable"
            with suppress(imagecodecs.BrotliError):
                others[body[:4]] = bytes(imagecodecs.brotli_decode(body[4:], out=LARGEST_BOX))
        else:
            others.setdefault(kind, body)
    return b"".join(parts), others


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data, lost = file.read(), list[str]()
    if data.find(data[:10], 1) > 0:  # a codestream does not say where it ends
        raise ImageError(decode.SEVERAL)
    codestream, others = _split(data)
    header = jxl_header.Header(codestream)
    request.check(*header.size)
    if header.animated:
        raise ImageError("is an animation; save each of its frames as a file of its own first")
    if jxl_header.BLACK in header.channels:
        raise ImageError("is a CMYK JPEG XL file, which cannot be read; save it as RGB")
    try:
        pixels = imagecodecs.jpegxl_decode(codestream, 0, numthreads=machine.cpu_quota())
    except (imagecodecs.JpegxlError, RuntimeError) as error:
        cut = "NEED_MORE_INPUT" in str(error)
        raise ImageError(decode.TRUNCATED if cut else "is damaged or truncated") from error
    if header.grey and pixels.ndim == 3 and header.channels != [jxl_header.ALPHA]:
        pixels = pixels[0]  # it comes in planes
    pixels = np.atleast_3d(pixels)
    if pixels.dtype.kind == "u":
        pixels = rescale_bits(pixels, min(header.bits, 16), 8 * pixels.itemsize)
    if len(header.channels) > (pixels.shape[2] in (2, 4)):
        lost.append("further channels")
    if header.premultiplied and pixels.shape[2] in (2, 4):
        pixels = decode.unpremultiplied(pixels)
    found = header.colour
    if header.has_profile and header.xyb:  # libjxl then gives linear sRGB
        found = replace(found, cicp=(1, 8))
    elif header.has_profile:
        if not HAS_PROFILES:
            raise ImageError("has a colour profile, which needs a package: pip install pylibjxl")
        import pylibjxl

        found = replace(found, icc=pylibjxl.decode(codestream, True)[1]["icc"])
    lost += ["gain map"] if b"jhgm" in others else []
    block = others.get(b"Exif", b"")
    block = block[4 + int.from_bytes(block[:4]) :]
    return decode.finish(
        pixels,
        replace(found, **exif.parse(block, lost), xmp=others.get(b"xml ")),
        lost,
        turn=1,
        lossless=not header.xyb and b"jbrd" not in others,
        bits=header.bits if 8 < header.bits < 16 else None,
    )


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[bytes]:
    """Only opaque 8-bit sRGB is compressed with loss: the bindings get anything else wrong."""
    pixels, found, grey = picture.pixels, picture.metadata, picture.colour.shape[2] == 1
    shallow = pixels.dtype == np.uint8 and not colour.is_hdr(found)
    found = colour.as_profile(found, grey=grey) if shallow else found
    icc, cicp = None if found.cicp else found.icc, found.cicp or colour.SRGB
    lossy = quality and shallow and picture.alpha is None and (not icc or colour.is_srgb(icc))
    if icc and shallow and not lossy and pixels.shape[2] != 2 and HAS_PROFILES:
        import pylibjxl

        plane = pixels[..., 0] if grey else pixels
        codestream = _split(pylibjxl.encode(plane, EFFORT, lossless=True, icc=icc))[0]
    else:
        if icc and not colour.is_srgb(icc):
            lost.append("profile, so the colours were converted")
            pixels, cicp = _in_rec_2020(picture, icc)
        coded = imagecodecs.jpegxl_encode(
            pixels[..., 0] if pixels.shape[2] == 1 else pixels,
            effort=EFFORT,
            distance=0.1 + (100 - quality) * 0.09 if quality and lossy else None,  # as in cjxl
            lossless=not lossy,
            numthreads=machine.cpu_quota(),
        )
        codestream = _split(bytes(coded))[0]
        codestream = codestream if lossy else jxl_header.relabelled(codestream, cicp)
    block, level = found.exif_block(picture.size), b"\5" if shallow else b"\x0a"
    yield SIGNATURE + box(b"ftyp", b"jxl \0\0\0\0jxl ") + box(b"jxll", level)
    yield box(b"Exif", bytes(4), block) if block else b""
    yield box(b"xml ", found.xmp) if found.xmp else b""
    yield box(b"jxlc", codestream)


def _in_rec_2020(picture: Picture, icc: bytes) -> tuple[np.ndarray, tuple[int, int]]:
    """It holds nearly any colour, and needs no profile."""
    linear, grey = picture.pixels.dtype.kind == "f", colour.profile_space(icc) == "gray"
    source = convert_depth(picture.colour if grey else picture.rgb, "f4" if linear else "u2")
    target = colour.profile(colour.PRIMARIES[9], 1 if linear else None, grey=grey)
    if (converted := colour.convert(source, icc, target)) is None:
        return picture.pixels, colour.SRGB
    if picture.alpha is not None:
        converted = np.dstack([converted, convert_depth(picture.alpha, converted.dtype)])
    return converted, (9, 8 if linear else 13)
