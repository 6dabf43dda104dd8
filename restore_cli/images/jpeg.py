"""JPEG. libjpeg-turbo does the pixels and is heard when it finds damage; segments are read here."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL.ExifTags import Base

from restore_cli.errors import ImageError
from restore_cli.images import decode, exif, metadata, xmp
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture, rescale_bits

SOI, EOI, SOS, COMMENT = 0xD8, 0xD9, 0xDA, 0xFE
APP0, APP1, APP2, APP11, APP13, APP14 = 0xE0, 0xE1, 0xE2, 0xEB, 0xED, 0xEE
FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
SEQUENTIAL, LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC3, 0xCB)
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers belong to their scan
JFIF, ICC, MPF, PHOTOSHOP = b"JFIF\0", b"ICC_PROFILE\0", b"MPF\0", b"Photoshop 3.0\0"
XMP, EXTENDED_XMP = b"http://ns.adobe.com/xap/1.0/\0", b"http://ns.adobe.com/xmp/extension/\0"
MPF_COUNT = 0xB001
SEGMENT = 65_533
SLACK = 8  # bytes that some encoders leave unused at the end of a scan


@dataclass
class Stream:
    """One JPEG, taken apart."""

    coded: list[bytes | memoryview] = field(default_factory=lambda: [b"\xff\xd8"])
    """Only what the decoder needs, so that whatever it complains of concerns the picture."""
    extras: list[tuple[int, bytes]] = field(default_factory=list)
    process: int = 0
    bits: int = 0
    size: tuple[int, int] = (0, 0)
    channels: int = 0
    finished: set[tuple[int, int]] = field(default_factory=set)
    """The components and coefficients whose last scan has begun."""
    end: int = 0
    closed: bool = False

    def find(self, marker: int, prefix: bytes = b"") -> list[bytes]:
        bodies = (body for kind, body in self.extras if kind == marker)
        return [body[len(prefix) :] for body in bodies if body.startswith(prefix)]

    @property
    def by_camera(self) -> bool:
        tags = exif.parse(b"".join(self.find(APP1, exif.PREFIX)), []).get("exif", {})
        return Base.Make in tags


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _split(data: bytes, start: int = 0) -> Stream:
    stream, at = Stream(end=len(data)), start + 2
    while found := MARKER.search(data, at):
        marker, at = found[0][1], found.end()
        if marker in (SOI, EOI):
            stream.closed, stream.end = marker == EOI, at if marker == EOI else at - 2
            break
        length = max(2, int.from_bytes(data[at : at + 2]))
        body, at = data[at + 2 : at + length], at + length
        if at > len(data):
            break
        if (marker >= APP0 and marker != APP14) or marker == COMMENT:
            stream.extras.append((marker, body))
            if marker == APP0 and body.startswith(JFIF):  # it says that the colours are YCbCr
                stream.coded.append(_jfif(None))
            continue
        if marker in FRAMES and len(body) >= 6 and not stream.process:
            stream.bits, height, width, stream.channels = struct.unpack_from(">BHHB", body)
            stream.process, stream.size = marker, (width, height)
        if marker == SOS and stream.process in SEQUENTIAL:
            body = body[:-3] + b"\0\x3f\0"  # some phones write zeros here
        stream.coded.append(_segment(marker, body))
        if marker == SOS and len(body) >= 6:
            first, last = (0, 63) if stream.process in LOSSLESS else body[-3:-1]
            if not body[-1] & 15 or stream.process in LOSSLESS:
                stream.finished |= {(c, k) for c in body[1:-3:2] for k in range(first, last + 1)}
            following = MARKER.search(data, at)
            # A file that was cut may be filled up with zeros, which would decode as picture.
            end = following.start() if following else len(data.rstrip(b"\0")) + 2
            stream.coded.append(memoryview(data)[at:end])
            at = max(at, end)
    return stream


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data, lost = file.read(), list[str]()
    stream = _split(data)
    if not stream.closed and data.endswith(b"\xff\xd9"):  # damage has looked like a segment
        stream.closed = stream.end == len(data)
    if not stream.closed and not (0 < 64 * stream.channels <= len(stream.finished)):
        raise ImageError(decode.TRUNCATED)
    if not stream.process:
        raise ImageError("is damaged: it has no frame header")
    request.check(*stream.size)
    _check_rest(data, stream, lost)
    found, notes = _metadata(stream, lost), []
    pixels = _pixels(stream)
    if stream.channels == 4:
        pixels, found, note = decode.from_cmyk(np.invert(pixels, out=pixels), found)
        notes.append(note)
    bits = stream.bits if stream.bits != 8 else None
    lossless = stream.process in LOSSLESS
    return decode.finish(pixels, found, lost, lossless=lossless, bits=bits, notes=tuple(notes))


def _pixels(stream: Stream) -> np.ndarray:
    last = stream.coded[-1]
    coded = b"".join([*stream.coded, b"\xff\xd9"])
    space = {1: "gray", 4: "cmyk"}.get(stream.channels, "rgb")
    try:
        if stream.bits == 8:
            return simplejpeg.decode_jpeg(coded, space, strict=True)
    except ValueError as error:
        if unused := re.search(r"(\d+) extraneous bytes before marker (0x..)", str(error)):
            count = int(unused[1]) - SLACK
            if count <= 0 or (unused[2] == "0xd9" and len(set(last[-count:])) == 1):
                return simplejpeg.decode_jpeg(coded, space, strict=False)
        if "subsampling" not in str(error):
            cause = str(error).removeprefix("Corrupt JPEG data: ")
            message = f"is damaged: part of the picture cannot be decoded ({cause})"
            raise ImageError(message if stream.closed else decode.TRUNCATED) from error
    # Deep samples and rare subsampling. This decoder does not report a scan that ends early.
    import imagecodecs

    if not stream.closed:
        raise ImageError(decode.TRUNCATED)
    pixels = imagecodecs.jpeg8_decode(coded, outcolorspace="cmyk" if space == "cmyk" else None)
    return rescale_bits(pixels, stream.bits, 8 * pixels.itemsize)


def _check_rest(data: bytes, main: Stream, lost: list[str]) -> None:
    """Previews, gain maps and depth maps may follow a photo; another frame may not."""
    index = exif.parse(b"".join(main.find(APP2, MPF)[:1]), []).get("exif", {})
    announced, end = exif.number(index, MPF_COUNT, 1) - 1, main.end
    has_parts = main.by_camera or any(b"Container" in x for x in main.find(APP1, XMP))
    while (start := decode.next_picture(data, end)) is not None and data[start] == 0xFF:
        other = _split(data, start)
        is_part = has_parts and max(other.size) < max(main.size) and not other.by_camera
        if announced <= 0 and not is_part:
            break
        announced, end = announced - 1, other.end
        lost.append("appended pictures")
    decode.check_end(data, end, lost)


def metadata_of(data: bytes, lost: list[str]) -> Metadata:
    return _metadata(_split(data), lost)


def _metadata(stream: Stream, lost: list[str]) -> Metadata:
    parts = sorted(set(stream.find(APP2, ICC)))
    if parts and parts[0][1:2] != bytes([len(parts) % 256]):
        lost.append("incomplete colour profile")
        parts = []
    packet = next(iter(stream.find(APP1, XMP)), None)
    if extension := sorted(stream.find(APP1, EXTENDED_XMP)):  # by digest, length and offset
        packet = xmp.merged(packet, b"".join(part[40:] for part in extension), lost)
    elif packet and b"HasExtendedXMP" in packet:
        lost.append("extended XMP")
    if any(b"c2pa" in body for body in stream.find(APP11)):
        lost.append("content credentials")
    dpi = None
    for header in stream.find(APP0, JFIF):
        unit, x, y = struct.unpack(">BHH", header[2:7].ljust(5, b"\0"))
        if unit in (1, 2) and x and y:
            dpi = (x * 2.54, y * 2.54) if unit == 2 else (x, y)
    return Metadata(
        **exif.parse(b"".join(stream.find(APP1, exif.PREFIX)), lost),
        icc=b"".join(part[2:] for part in parts) or None,
        xmp=packet,
        iptc=metadata.iptc_from_photoshop(b"".join(stream.find(APP13, PHOTOSHOP)), lost),
        comment=b"\n".join(stream.find(COMMENT)),
        dpi=dpi,
    )


def _jfif(dpi: tuple[float, float] | None) -> bytes:
    density = (min(max(round(side), 1), 65535) for side in dpi or (1, 1))
    return _segment(APP0, JFIF + struct.pack(">BBBHHH", 1, 1, bool(dpi), *density, 0))


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[bytes | memoryview]:
    grey, found = picture.pixels.shape[2] == 1, picture.metadata
    space, sampling = ("gray", "gray") if grey else ("rgb", "444")
    coded = simplejpeg.encode_jpeg(picture.pixels, quality or 100, space, sampling, fastdct=False)
    if len(exif.PREFIX + found.exif_block(picture.size)) > SEGMENT:
        found = found.without_maker_note(lost)
    if len(XMP + (found.xmp or b"")) > SEGMENT:

        def large(name: str, value: str) -> str | None:
            return f"XMP {re.split('[/#]', name)[-1]}" if len(value) > SEGMENT // 16 else None

        found = replace(found, xmp=xmp.without(found.xmp, large, lost))
    icc, step = found.icc or b"", SEGMENT - len(ICC) - 2
    parts = [icc[at : at + step] for at in range(0, len(icc), step)]
    segments = [
        (APP1, exif.PREFIX, found.exif_block(picture.size, with_dpi=False), "EXIF"),
        (APP1, XMP, found.xmp, "XMP"),
        *((APP2, ICC + bytes([n, len(parts)]), part, "") for n, part in enumerate(parts, 1)),
        (APP13, PHOTOSHOP, found.iptc and metadata.iptc_to_photoshop(found.iptc), "IPTC"),
        (COMMENT, b"", found.comment, "comment"),
    ]
    yield b"\xff\xd8" + _jfif(found.dpi)
    for marker, prefix, body, name in segments:
        if body and len(prefix + body) > SEGMENT:
            lost.append(name)
        elif body:
            yield _segment(marker, prefix + body)
    yield memoryview(coded)[2 + len(_jfif(None)) :]
