"""PNG at any depth. Libpng does the pixels; the metadata chunks are read and placed here."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from restore_cli.errors import ImageError
from restore_cli.images import colour, decode, exif, metadata
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture, by_rows

SIGNATURE = b"\x89PNG\r\n\x1a\n"
SIGNATURE_AND_HEADER = 33
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
NOT_KEPT = {
    b"mDCV": "HDR light levels",
    b"cLLI": "HDR light levels",
    b"caBX": "content credentials",
}
XMP_KEY = b"XML:com.adobe.xmp"
RAW_PROFILE = b"Raw profile type "  # how ImageMagick and Exiv2 store what JPEG has segments for
PER_METRE, UNIT = 0.0254, 100_000
MOST_INFLATED = 64 << 20


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", len(body), kind) + body + zlib.crc32(kind + body).to_bytes(4)


def _is_sound(chunk: memoryview) -> bool:
    return imagecodecs.deflate_crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])  # type: ignore[arg-type]


def read(file: BinaryIO, request: decode.Request) -> Picture:
    data, lost = file.read(), list[str]()
    if len(data) < SIGNATURE_AND_HEADER:
        raise ImageError(decode.TRUNCATED)
    if not data.startswith(SIGNATURE) or data[12:16] != b"IHDR":
        by_apple = data[12:16] == b"CgBI"
        raise ImageError("is in Apple's CgBI form" if by_apple else "is damaged in its header")
    width, height, bits, model = struct.unpack_from(">IIBB", data, 16)
    request.check(width, height)
    indices = request.indices and (model == 3 or bits == 1)
    coded, chunks, view = [memoryview(SIGNATURE)], list[tuple[bytes, bytes]](), memoryview(data)
    at, closed, keyed = len(SIGNATURE), False, False
    while at + 12 <= len(data) and not closed:
        length, kind = struct.unpack_from(">I4s", data, at)
        if not kind.isalpha():
            break
        whole, at, closed = view[at : at + length + 12], at + length + 12, kind == b"IEND"
        if indices and kind in (b"PLTE", b"tRNS"):  # each index becomes its own grey
            ramp = np.arange(min(length // 3, 256), dtype=np.uint8).repeat(3).tobytes()
            coded.append(memoryview(_chunk(kind, ramp) if kind == b"PLTE" else b""))
        elif kind in PIXEL_CHUNKS:
            coded.append(whole)
            keyed |= kind == b"tRNS"
        elif _is_sound(whole):
            chunks.append((kind, bytes(whole[8:-4])))
        elif not closed:
            lost.append(f"damaged {kind.decode()} chunk")
    if animation := dict(chunks).get(b"acTL"):
        request.check(width, height, int.from_bytes(animation[:4]))
    decode.check_end(data, at, lost)
    found = _metadata(chunks, lost)
    plain = model in (2, 6) and bits == 8 and not keyed and closed and not lost
    if plain and all(map(_is_sound, coded[1:])):  # spng is faster, but tests no checksum
        with suppress(imagecodecs.SpngError):
            return decode.finish(_full_range(imagecodecs.spng_decode(data), chunks), found, lost)
    try:
        pixels = imagecodecs.png_decode(b"".join([*coded, _chunk(b"IEND", b"")]))
    except (imagecodecs.PngError, UnicodeError) as error:  # some of its messages come garbled
        cut = not closed and (at + 12 > len(data) or not any(data[at : at + 12]))
        message = "is damaged: its pixel data or their checksum is wrong"
        raise ImageError(decode.TRUNCATED if cut else message) from error
    if indices:
        pixels = np.atleast_3d(pixels)[..., :1]
        return Picture(pixels.copy() if model == 3 else pixels // 255, format=decode.PALETTE)
    return decode.finish(_full_range(pixels, chunks), found, lost)


def _full_range(pixels: np.ndarray, chunks: list[tuple[bytes, bytes]]) -> np.ndarray:
    if dict(chunks).get(b"cICP", b"")[3:] == b"\0":  # video's narrow range
        part, span = Picture(np.atleast_3d(pixels)).colour, 256 - 256 / 256**pixels.itemsize
        part[:] = by_rows(part, lambda rows: (rows * span - 16) / 219)
    return pixels


def _metadata(chunks: list[tuple[bytes, bytes]], lost: list[str]) -> Metadata:
    fields: dict[str, Any] = {}
    text, budget, has_profile = [], MOST_INFLATED, b"iCCP" in dict(chunks)

    def inflate(data: bytes) -> bytes:
        nonlocal budget
        inflated = (inflater := zlib.decompressobj()).decompress(data, max(budget, 1))
        budget -= len(inflated)
        if not inflater.eof:
            raise ValueError("cut off, or too large")
        return inflated

    for kind, body in chunks:
        key, _, value = body.partition(b"\0")
        try:
            if kind == b"iCCP":
                fields["icc"] = inflate(value[1:])
            elif kind == b"cICP":
                fields["cicp"] = struct.unpack("BBxx", body)
            elif kind == b"sRGB" and not has_profile:
                fields.setdefault("cicp", colour.SRGB)
            elif kind == b"gAMA" and 0.1 < (inverse := int.from_bytes(body) / UNIT) < 10:
                fields["gamma"] = 1 / inverse
            elif kind == b"cHRM" and all(0 < v <= UNIT for v in struct.unpack(">8I", body)[:2]):
                fields["chromaticities"] = tuple(v / UNIT for v in struct.unpack(">8I", body))
            elif kind == b"pHYs" and (density := struct.unpack(">IIB", body))[2] and all(density):
                fields["dpi"] = (density[0] * PER_METRE, density[1] * PER_METRE)
            elif kind == b"eXIf":
                fields |= exif.parse(body, lost)
            elif kind in NOT_KEPT:
                lost.append(NOT_KEPT[kind])
            elif kind in TEXT_CHUNKS:
                if kind == b"iTXt":
                    compressed, value = value[0], value[2:].split(b"\0", 2)[2]
                    value = inflate(value) if compressed else value
                elif kind == b"zTXt":
                    value = inflate(value[1:])
                if key == XMP_KEY:
                    fields["xmp"] = value
                elif key.startswith(RAW_PROFILE):
                    fields = _raw_profile(key.removeprefix(RAW_PROFILE), value, lost) | fields
                elif not key.startswith(b"exif:") and metadata.unless_picture(
                    key + value, "text", lost
                ):
                    text.append((kind, body))
        except (ValueError, IndexError, struct.error, zlib.error):
            lost.append(f"unreadable {kind.decode()} chunk")
    return Metadata(**fields, text=tuple(text))


def _raw_profile(name: bytes, value: bytes, lost: list[str]) -> dict[str, Any]:
    _, length, *lines = value.lstrip().split(b"\n")
    data = bytes.fromhex(b"".join(lines)[: 2 * int(length)].decode())  # rubbish may follow
    match name.lower():
        case b"exif" | b"app1" if not data.startswith(b"http"):
            return exif.parse(data, lost)
        case b"xmp" | b"app1":
            return {"xmp": data[data.find(b"<") :]}
        case b"icc" | b"icm":
            return {"icc": data}
        case b"iptc" | b"8bim":
            resources = data.removeprefix(b"Photoshop 3.0\0")
            is_wrapped = resources.startswith(b"8BIM")
            return {"iptc": metadata.iptc_from_photoshop(resources, lost) if is_wrapped else data}
    lost.append("a raw profile")
    return {}


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[bytes | memoryview]:
    # Run-length coding of the differences is as small as the default on photos, and far faster.
    coded = memoryview(
        imagecodecs.png_encode(
            picture.pixels,
            level=1,
            strategy=imagecodecs.PNG.STRATEGY.RLE,
            filter=imagecodecs.PNG.FILTER.SUB,
        )
    )
    found = picture.metadata
    icc, plain = found.icc, found.cicp == colour.SRGB and not found.icc
    if found.cicp and not icc and not colour.is_hdr(found):  # many readers know no cICP
        icc = colour.as_profile(found, grey=picture.colour.shape[2] == 1).icc
    iptc = found.iptc and metadata.iptc_to_photoshop(found.iptc)
    chunks = [
        (b"cICP", found.cicp and not plain and bytes([*found.cicp, 0, 1])),
        (b"sRGB", plain and b"\0"),
        (b"iCCP", icc and b"ICC profile\0\0" + zlib.compress(icc)),
        (b"gAMA", found.gamma and round(UNIT / found.gamma).to_bytes(4)),
        (b"cHRM", b"".join(round(v * UNIT).to_bytes(4) for v in found.chromaticities or ())),
        (b"pHYs", found.dpi and b"".join(_per_metre(dpi) for dpi in found.dpi) + b"\1"),
        (b"eXIf", found.exif_block(picture.size, with_dpi=False)),
        (b"iTXt", found.xmp and XMP_KEY + bytes(5) + found.xmp),
        (
            b"tEXt",
            iptc and RAW_PROFILE + b"iptc\0\niptc\n%8d\n%s\n" % (len(iptc), iptc.hex().encode()),
        ),
        *found.text,
    ]
    yield coded[:SIGNATURE_AND_HEADER]
    yield from (_chunk(kind, body) for kind, body in chunks if body)
    yield coded[SIGNATURE_AND_HEADER:]


def _per_metre(dpi: float) -> bytes:
    return min(round(dpi / PER_METRE), 2**31 - 1).to_bytes(4)
