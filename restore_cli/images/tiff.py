"""TIFF. tifffile reads every layout; the tags go the same way as EXIF, which has their form."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import tifffile
from PIL.ExifTags import Base
from PIL.TiffTags import BYTE
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from restore_cli import formats
from restore_cli.errors import ImageError
from restore_cli.images import decode, exif, geo, metadata
from restore_cli.images.metadata import RESOLUTION, Metadata
from restore_cli.images.picture import Picture, convert_depth, rescale_bits, white

SENSOR: tuple[int, ...] = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
CHANNELS: dict[int, int] = {
    **dict.fromkeys((PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE), 1),
    **dict.fromkeys(
        (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB), 3
    ),
    PHOTOMETRIC.SEPARATED: 4,
}
UNITS = (*RESOLUTION, Base.ResolutionUnit)
WANTED = {*metadata.DESCRIPTIVE_TAGS, *geo.TAGS, *UNITS, geo.GDAL_NODATA, Base.Orientation}
WANTED |= {Base.InterColorProfile, Base.XMLPacket, Base.IPTCNAA, Base.ImageResources}
NOT_KEPT = {37724: "layers", 50839: "ImageJ overlays"}
IMAGEJ_LAYOUT = re.compile(rb"^(images|channels|slices|frames|hyperstack|mode)=.*\n?", re.MULTILINE)
LARGEST_FILE = 2**32 - 2**24


def read(file: BinaryIO, request: decode.Request) -> Picture:
    lost: list[str] = []
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        if not tiff.pages:
            raise ImageError(decode.TRUNCATED)
        first = tiff.pages.first
        if first.is_dng or any(p.aspage().photometric in SENSOR for p in first.pages or [first]):
            from restore_cli.images import raw

            file.seek(0)
            return replace(raw.read(file, request), format="RAW")
        everything = [page.aspage() for page in tiff.pages]
        pages = [page for page in everything if not page.is_reduced and not page.is_mask]
        page = (pages or everything)[0]
        planes = (tiff.imagej_metadata or {}).get("images", 1) if page.samplesperpixel == 1 else 1
        request.check(page.imagewidth, page.imagelength, max(len(pages), page.imagedepth, planes))
        if page.samplesperpixel > 4:  # each three further bands count as another picture
            request.check(page.imagewidth * math.ceil(page.samplesperpixel / 4), page.imagelength)
        if data_end(page) > tiff.filehandle.size or len(page.dataoffsets) < math.prod(page.chunked):
            raise ImageError(decode.TRUNCATED)
        _check_rest(file, max(map(data_end, everything)))
        lost += [name for code, name in NOT_KEPT.items() if code in page.tags]
        lost += ["mask" for other in everything if other.is_mask]
        found = _metadata(exif.Reader(file, big=tiff.is_bigtiff), page, lost)
        samples, model = _samples(file, page, found.orientation)
        if request.indices and (model == PHOTOMETRIC.PALETTE or page.bitspersample == 1):
            return Picture(decode.upright(samples, found.orientation), format=decode.PALETTE)
        return _picture(samples, model, page, found, lost)


def data_end(page: TiffPage) -> int:
    return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)


def _check_rest(file: BinaryIO, end: int) -> None:
    """A TIFF does not say where it ends, so look for another one behind its last pixels."""
    file.seek(end)
    rest = file.read(1 << 20)
    for found in list(re.finditer(formats.FORMATS["TIFF"].signature, rest))[:16]:
        with suppress(tifffile.TiffFileError, IndexError, ValueError):
            with tifffile.TiffFile(file, name="next.tif", offset=end + found.start()) as other:
                is_picture = other.pages.first.size and data_end(other.pages.first)
            if is_picture:
                raise ImageError(decode.SEVERAL)


def _metadata(reader: exif.Reader, page: TiffPage, lost: list[str]) -> Metadata:
    tags = reader.directory(page.offset, WANTED)
    if reader.damaged:
        lost.append("unreadable tags")

    def content(code: int) -> bytes:
        """IPTC is often declared as 32-bit numbers."""
        return exif.packed(tags[code], reader.order) if code in tags else b""

    calibration, nodata = exif.Directory(), None
    in_inches = exif.number(tags, Base.ResolutionUnit, 2) == 2
    if (
        "unit=" in page.description
        if page.is_imagej
        else (not in_inches and exif.number(tags, Base.XResolution, 1) != 1)
    ):
        calibration = {code: tags[code] for code in UNITS if code in tags}
    if page.is_imagej and calibration:
        description = IMAGEJ_LAYOUT.sub(b"", content(Base.ImageDescription))
        calibration[Base.ImageDescription] = tags[Base.ImageDescription]._replace(value=description)
    if page.is_ome:
        lost.append("OME description")
    if page.shaped_description or page.is_imagej or page.is_ome:  # describes the old layout
        tags.pop(Base.ImageDescription, None)
    with suppress(ValueError):
        nodata = float(content(geo.GDAL_NODATA).rstrip(b"\0"))
    iptc = metadata.iptc_from_photoshop(content(Base.ImageResources), lost)
    return Metadata(
        icc=content(Base.InterColorProfile) or None,
        exif=tags,
        byte_order=reader.order,
        xmp=content(Base.XMLPacket),
        iptc=content(Base.IPTCNAA) or iptc,
        geo=geo.collect(tags),
        calibration=calibration,
        nodata=nodata,
    )


def _samples(file: BinaryIO, page: TiffPage, orientation: int) -> tuple[np.ndarray, int]:
    """(H, W, samples) as stored, and their colour model."""
    model, is_jpeg = page.photometric, page.compression == COMPRESSION.JPEG
    if model not in CHANNELS or page.samplesperpixel < CHANNELS[model]:
        name = getattr(model, "name", model)
        raise ImageError(f"has the colour model {name}, which cannot be read; save it as RGB")
    if page.dtype is None or page.dtype.kind == "c" or page.dtype.str[1:] in ("i8", "u8"):
        raise ImageError(f"has {page.dtype or 'unusual'} samples; save it as 16-bit or float")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise ImageError(f"has the compression {name}, which cannot be read")
    in_planes = page.planarconfig == 2 and model in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.RGB)
    if in_planes if is_jpeg else model == PHOTOMETRIC.YCBCR:
        import imagecodecs

        file.seek(0)  # libtiff knows the subsampling and the ranges; it also mirrors, so undo that
        rgba = imagecodecs.tiff_decode(file.read(), page.index, asrgb=True)
        return decode.turned(
            rgba[..., : page.samplesperpixel], (orientation - 1) % 4 + 1
        ), PHOTOMETRIC.RGB
    samples = page.asarray(squeeze=False)[:, 0]
    samples = np.moveaxis(samples[..., 0], 0, 2) if len(samples) > 1 else samples[0]
    return samples.view(np.uint8) if samples.dtype == bool else samples, model


def _picture(
    samples: np.ndarray, model: int, page: TiffPage, found: Metadata, lost: list[str]
) -> Picture:
    count, notes, bits = CHANNELS[model], list[str](), page.bitspersample
    kinds = [*page.extrasamples, *[EXTRASAMPLE.UNSPECIFIED] * samples.shape[2]]
    kinds = kinds[: samples.shape[2] - count]
    if len(kinds) == 1 and not page.extrasamples:  # as OpenCV writes alpha
        kinds = [EXTRASAMPLE.UNASSALPHA]
    if model == PHOTOMETRIC.MINISBLACK and kinds[:2] == [EXTRASAMPLE.UNSPECIFIED] * 2:
        count, kinds = 3, kinds[2:]  # as GDAL writes colour of more than 8 bits
        notes.append("its first three bands were taken as RGB")
    if model == PHOTOMETRIC.PALETTE and page.colormap is not None:
        table = page.colormap.T
        table = (table if table.max() < 256 else table >> 8).astype(np.uint8)
        if found.nodata is not None and found.nodata in range(len(table)) and not kinds:
            opacity = np.where(np.arange(len(table)) == found.nodata, 0, 255).astype(np.uint8)
            table, kinds = np.column_stack([table, opacity]), [EXTRASAMPLE.UNASSALPHA]
        rest = convert_depth(samples[..., 1:], np.uint8)
        samples, count = np.dstack([table[samples[..., 0]], rest]), 3
        found = replace(found, nodata=None)
    elif samples.dtype.kind == "u" and samples.itemsize < 3 and isinstance(bits, int):
        samples = rescale_bits(samples, bits, 8 * samples.itemsize)
    alpha = next((index for index, kind in enumerate(kinds) if kind), None)
    others = [count + index for index in range(len(kinds)) if index != alpha]
    bands, pixels = None, samples
    if others:
        bands = samples[..., others]
        pixels = samples[..., [*range(count), *([] if alpha is None else [count + alpha])]]
        notes.append(f"its {len(others)} further band(s) were copied, not restored")
    if alpha is not None and kinds[alpha] == EXTRASAMPLE.ASSOCALPHA:
        pixels = decode.unpremultiplied(pixels)
        notes.append("premultiplied alpha was converted to straight alpha")
    rgb = None
    if model == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = white(pixels.dtype) - pixels[..., 0]
    elif model == PHOTOMETRIC.SEPARATED:
        rgb, found, note = decode.from_cmyk(pixels[..., :4], found)
        notes.append(note)
    elif model in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
        rgb, found, note = decode.from_lab(
            pixels[..., :3], found, signed=model == PHOTOMETRIC.CIELAB
        )
        notes.append(note)
    if rgb is not None:
        pixels = np.dstack([rgb, pixels[..., count:]])
    return decode.finish(
        pixels,
        found,
        lost,
        notes=tuple(notes),
        bands=bands,
        alpha_band=alpha or 0,
        bits=bits if bits in (10, 12, 14) else None,
    )


def encode(picture: Picture, quality: int | None, lost: list[str]) -> Iterator[bytes | memoryview]:
    """One uncompressed strip behind one directory."""
    pixels, found, colours = picture.pixels, picture.metadata, picture.colour.shape[2]
    kinds = [] if picture.alpha is None else [EXTRASAMPLE.UNASSALPHA]
    if (bands := picture.bands) is not None:
        before, after = np.split(convert_depth(bands, pixels.dtype), [picture.alpha_band], axis=2)
        pixels = np.dstack([picture.colour, before, pixels[..., colours:], after])
        plain = [EXTRASAMPLE.UNSPECIFIED]
        kinds = plain * before.shape[2] + kinds + plain * after.shape[2]
    if pixels.nbytes > LARGEST_FILE:
        raise ImageError("is too large for a TIFF (4 GB); write a PNG instead")
    height, width, channels = pixels.shape
    nodata = "" if found.nodata is None else repr(found.nodata).removesuffix(".0")
    own = {
        Base.ImageWidth: exif.longs(width),
        Base.ImageLength: exif.longs(height),
        Base.RowsPerStrip: exif.longs(height),
        Base.SamplesPerPixel: exif.shorts(channels),
        Base.BitsPerSample: exif.shorts(*[pixels.itemsize * 8] * channels),
        Base.SampleFormat: exif.shorts(*["uif".index(pixels.dtype.kind) + 1] * channels),
        Base.PhotometricInterpretation: exif.shorts(2 if colours == 3 else 1),
        Base.PlanarConfiguration: exif.shorts(1),
        Base.ExtraSamples: exif.shorts(*kinds),
        Base.Compression: exif.shorts(COMPRESSION.NONE),
        Base.StripOffsets: exif.longs(0),
        Base.StripByteCounts: exif.longs(pixels.nbytes),
        Base.InterColorProfile: exif.blob(found.icc or b""),
        Base.XMLPacket: exif.Tag(BYTE, found.xmp),
        Base.IPTCNAA: exif.blob(found.iptc or b""),
        geo.GDAL_NODATA: exif.text(nodata) if nodata else exif.blob(b""),
    }
    tags = found.tags_for(picture.size) | found.calibration | found.geo
    tags |= {code: tag for code, tag in own.items() if tag.value}
    tags[Base.StripOffsets] = exif.longs(len(exif.serialise(tags, found.byte_order)))
    yield exif.serialise(tags, found.byte_order)
    yield (
        np.ascontiguousarray(
            pixels, pixels.dtype.newbyteorder(">" if found.byte_order == ">" else "<")
        )
        .view(np.uint8)
        .data
    )
