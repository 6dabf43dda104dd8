"""HEIC, through the optional pillow-heif, and what AVIF has in common with it."""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from restore_cli import formats
from restore_cli.images import boxes, colour, decode, exif
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture, rescale_bits

RGB_MATRIX, BT601_MATRIX, BT2020_MATRIX = 0, 6, 9
# By the type of an item, a property or an auxiliary picture.
NOT_KEPT = {
    rb"\0tmap|:aux:hdrgainmap": "gain map",
    rb"hevc:2015:auxid:2|:auxiliary:depth": "depth map",
    rb":aux:[a-z]+matte": "mattes",
    rb"\0\0\0(\x0cclli|\x20mdcv)": "HDR light levels",
}


def read(file: BinaryIO, request: decode.Request) -> Picture:
    formats.check_installed("HEIF")
    import pillow_heif

    data, lost = file.read(), list[str]()
    meta = boxes.top_level(data, lost).get(b"meta", b"")
    items = dict(boxes.split(meta[4:])).get(b"iinf", b"\0")
    for _, entry in boxes.split(items[8 if items[0] else 6 :]):
        start = 10 if entry[0] == 3 else 8
        if not entry[start:].isascii():  # the binding crashes on a type that is not UTF-8
            data = data.replace(
                entry, entry[:start] + re.sub(rb"[\x80-\xff]", b"?", entry[start:]), 1
            )
    heif = pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    grid = heif.info.get("tiling") or {}  # some writers do not mark its tiles as hidden
    tiles = grid.get("num_columns", 0) * grid.get("num_rows", 0)
    request.check(heif.size[0], heif.size[1], 1 if len(heif) == tiles + 1 else len(heif))
    picture = finish(np.array(heif), heif.info["bit_depth"], heif.info, meta, lost)
    if heif.premultiplied_alpha:
        picture.pixels[:] = decode.unpremultiplied(picture.pixels)
    return picture


def finish(
    pixels: np.ndarray, bits: int, info: dict[Any, Any], meta: bytes, lost: list[str]
) -> Picture:
    """From pixels that the container's rotation has turned; EXIF's only repeats that one."""
    lost += [name for pattern, name in NOT_KEPT.items() if re.search(pattern, meta)]
    colours = [body for kind, body in boxes.primary_properties(meta) if kind == b"colr"]
    if not colours and b"grid" in meta:  # some phones label only the tiles
        colours = re.findall(rb"colr(nclx.{6})", meta, re.DOTALL)
    nclx = next((body[4:] for body in colours if body.startswith(b"nclx")), b"\0\2" * 3)
    primaries, transfer, matrix = nclx[1:6:2]
    profiles = (body[4:] for body in colours if body.startswith((b"prof", b"rICC")))
    icc = next(profiles, info.get("icc_profile")) or None
    is_named = not icc and {primaries, transfer} != {colour.UNSPECIFIED}
    found = Metadata(
        **exif.parse(info.get("exif"), lost),
        icc=icc,
        cicp=(primaries, transfer) if is_named else None,
        xmp=info.get("xmp"),
    )
    pixels = rescale_bits(pixels, bits, 8 * pixels.itemsize)
    lossless = matrix == RGB_MATRIX  # only such files store RGB
    return decode.finish(
        pixels, found, lost, turn=1, lossless=lossless, bits=bits if bits > 8 else None
    )


def samples(picture: Picture, lost: list[str]) -> tuple[np.ndarray, int]:
    """Of 8, 10 or 12 bits, and which."""
    if picture.pixels.dtype == np.uint8:
        return picture.pixels, 8
    bits = 12 if picture.bits == 12 else 10
    if (picture.bits or 16) > bits:
        lost.append(f"{picture.bits or 16} bits (cut to {bits})")
    return rescale_bits(picture.pixels, 16, bits), bits


def code_points(found: Metadata, *, lossless: bool) -> tuple[int, int, int]:
    """Primaries, transfer curve and matrix."""
    primaries, transfer = found.cicp or ((colour.UNSPECIFIED,) * 2 if found.icc else colour.SRGB)
    matrix = RGB_MATRIX if lossless else BT2020_MATRIX if primaries == 9 else BT601_MATRIX
    return primaries, transfer, matrix


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[memoryview]:
    import pillow_heif

    (pixels, bits), found = samples(picture, lost), picture.metadata
    mode = ("L", "LA", "RGB", "RGBA")[pixels.shape[2] - 1]
    if bits > 8:
        mode, pixels = "I;16" if mode == "L" else f"{mode};16", pixels << (16 - bits)
    if picture.alpha is not None and quality:
        lost.append("exact alpha")
    primaries, transfer, matrix = code_points(found, lossless=not quality)
    heif = pillow_heif.from_bytes(mode, picture.size, pixels.tobytes())
    block = found.exif_block(picture.size)
    given = {"icc_profile": found.icc, "xmp": found.xmp, "exif": block and exif.PREFIX + block}
    heif.info.update({key: value for key, value in given.items() if value}, bit_depth=bits)
    heif.save(
        file := io.BytesIO(),
        quality=quality or -1,
        chroma=444,
        color_primaries=primaries,
        transfer_characteristics=transfer,
        matrix_coefficients=matrix,
        full_range_flag=1,
    )
    yield file.getbuffer()
