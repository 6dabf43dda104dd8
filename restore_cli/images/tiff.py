"""TIFF: tifffile reads every layout; Pillow's EXIF writer keeps the Exif and GPS directories."""

import math
from dataclasses import replace
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from restore_cli.errors import ImageError
from restore_cli.images import decode, metadata
from restore_cli.images.picture import Picture, white

PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
SENSOR: tuple[int, ...] = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
PHOTOSHOP_LAYERS = 37724
LARGEST_FILE = 2**32 - 2**24


def read(file: BinaryIO, max_megapixels: float) -> Picture:
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        first = tiff.pages.first
        if first.is_dng or any(p.aspage().photometric in SENSOR for p in first.pages or [first]):
            raise ImageError(decode.RAW_ADVICE)
        everything = [page.aspage() for page in tiff.pages]
        pages = [page for page in everything if not page.is_reduced and not page.is_mask]
        page = (pages or everything)[0]
        decode.check_header((page.imagewidth, page.imagelength), len(pages), max_megapixels)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if max(ends) > tiff.filehandle.size or len(page.dataoffsets) < math.prod(page.chunked):
            raise ImageError(decode.TRUNCATED)

        exif = Image.Exif()
        exif.bigtiff, exif.endian = tiff.is_bigtiff, tiff.byteorder
        exif.load_from_fp(file, page.offset)
        info: dict[str, Any] = {
            "icc_profile": page.iccprofile,
            "xmp": page.tags.valueof(Base.XMLPacket),
            "photoshop": {metadata.PHOTOSHOP_IPTC: _raw_tag(file, page, Base.IPTCNAA)},
        }
        found = metadata.collect(exif, info)
        if page.shaped_description or page.is_imagej or page.is_ome:  # describes the old layout
            kept = {tag: v for tag, v in found.exif.items() if tag != Base.ImageDescription}
            found = replace(found, exif=kept)
        if page.photometric in PLAIN and page.bitspersample >= 8:
            pixels, notes = _pixels(page)
            picture = Picture(
                decode.upright(pixels, metadata.orientation(exif)), found, notes=notes
            )
        else:
            file.seek(0)
            image = TiffImageFile(file)
            image.seek(everything.index(page))
            image.load()  # which turns a TIFF upright
            picture = decode.from_pillow(image, found, orientation=1)
            if page.bitspersample > 8:
                picture = picture.noting(f"{page.bitspersample} bits were cut to 8")
        if PHOTOSHOP_LAYERS in page.tags:
            picture = picture.noting("its layers were not kept, only the flattened picture")
    return replace(picture, format="TIFF")


def _raw_tag(file: BinaryIO, page: tifffile.TiffPage, code: int) -> bytes | None:
    """IPTC is often declared as 32-bit numbers, which a parser would byte-swap."""
    if (tag := page.tags.get(code)) is None:
        return None
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


def _pixels(page: tifffile.TiffPage) -> tuple[np.ndarray, tuple[str, ...]]:
    if page.dtype not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise ImageError(f"{page.dtype} samples are not supported; save it as 16-bit or float")
    planes, depth, height, width, _ = page.shaped
    decode.check_frames(depth)
    pixels = page.asarray(squeeze=False)[:, 0]
    pixels = np.moveaxis(pixels[..., 0], 0, 2) if planes > 1 else pixels[0]
    if pixels.dtype == np.uint16 and page.bitspersample < 16:
        pixels = np.rint(pixels * np.float32(65535 / (2**page.bitspersample - 1))).astype(np.uint16)
    colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    kind = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
    kept = colours + (pixels.shape[2] == colours + 1 or kind != EXTRASAMPLE.UNSPECIFIED)
    if pixels.shape[2] > kept:
        raise ImageError(f"has {pixels.shape[2]} channels; save it as grey or RGB, with one alpha")
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = white(pixels.dtype) - pixels[..., 0]
    if kind != EXTRASAMPLE.ASSOCALPHA:
        return pixels, ()
    alpha = np.where(pixels[..., -1] > 0, pixels[..., -1], white(pixels.dtype))
    for channel in range(colours):
        straight = cv2.divide(pixels[..., channel].copy(), alpha, scale=white(pixels.dtype))
        pixels[..., channel] = straight.reshape(height, width)
    return pixels, ("premultiplied alpha was converted to straight alpha",)


def write(picture: Picture, file: BinaryIO) -> None:
    """One uncompressed strip behind one directory."""
    pixels, found = picture.pixels, picture.metadata
    if pixels.nbytes > LARGEST_FILE:
        raise ImageError("is too large for a TIFF (4 GB); write a PNG instead")
    height, width, channels = pixels.shape
    directory = found.exif_for(picture.size, with_dpi=True)
    directory.endian = "<"
    tags = {
        Base.ImageWidth: width,
        Base.ImageLength: height,
        Base.RowsPerStrip: height,
        Base.SamplesPerPixel: channels,
        Base.BitsPerSample: (pixels.itemsize * 8,) * channels,
        Base.SampleFormat: (3 if pixels.dtype.kind == "f" else 1,) * channels,
        Base.PhotometricInterpretation: int(PLAIN[2] if channels > 2 else PLAIN[0]),
        Base.ExtraSamples: None if picture.alpha is None else int(EXTRASAMPLE.UNASSALPHA),
        Base.Compression: 1,
        Base.StripOffsets: 0,  # Pillow adds the directory's length
        Base.StripByteCounts: pixels.nbytes,
        Base.InterColorProfile: found.icc,
        Base.XMLPacket: found.xmp,
        Base.IPTCNAA: found.iptc,
    }
    directory.update({tag: value for tag, value in tags.items() if value is not None})
    file.write(directory.tobytes().removeprefix(b"Exif\0\0"))
    file.write(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
