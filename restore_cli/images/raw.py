"""Camera raw files, developed by LibRaw: the camera's white balance and exposure, no smoothing."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

import rawpy
import tifffile
from PIL.ExifTags import IFD, Base
from PIL.TiffTags import LONG

from restore_cli.errors import ImageError
from restore_cli.images import colour, decode, exif, jpeg, tiff
from restore_cli.images.metadata import DESCRIPTIVE_TAGS, Metadata
from restore_cli.images.picture import Picture

SRGB_CURVE = (2.4, 12.92)
SENSOR_TAGS = (Base.MakerNote, Base.CFAPattern, Base.ColorSpace, IFD.Interop)


def read(file: BinaryIO, request: decode.Request) -> Picture:
    _check_whole(file)
    file.seek(0)
    lost: list[str] = []
    try:
        with rawpy.imread(file) as raw:
            request.check(raw.sizes.width, raw.sizes.height)
            pixels = raw.postprocess(
                use_camera_wb=True, no_auto_bright=True, gamma=SRGB_CURVE, output_bps=16
            )
            found = _metadata(file, raw, lost)
    except rawpy.LibRawFileUnsupportedError as error:
        raise ImageError("is damaged, or a raw format that LibRaw does not know") from error
    except (rawpy.LibRawIOError, rawpy.LibRawDataError) as error:
        raise ImageError("is a damaged or truncated raw file") from error
    found = found.without_maker_note(lost).without_tags(*SENSOR_TAGS)
    found = replace(found, icc=colour.profile(grey=pixels.shape[2] == 1))
    return decode.finish(pixels, found, lost, turn=1)  # LibRaw has turned it


def _check_whole(file: BinaryIO) -> None:
    """Before LibRaw finds out, because it then writes to stderr."""
    with suppress(tifffile.TiffFileError, IndexError), tifffile.TiffFile(file, name="raw") as raw:
        pages = [page.aspage() for page in (*raw.pages, *(raw.pages.first.pages or ()))]
        if max(map(tiff.data_end, pages)) > raw.filehandle.size:
            raise ImageError(decode.TRUNCATED)


def _metadata(file: BinaryIO, raw: Any, lost: list[str]) -> Metadata:
    """From the file if it is laid out as a TIFF, else from its preview; LibRaw fills the gaps."""
    file.seek(0)
    head, reader, found = file.read(8), exif.Reader(file), Metadata()
    if head[:2] in (b"II", b"MM") and head[6:] != b"HE":
        tags = reader.directory(None, {*DESCRIPTIVE_TAGS, Base.Orientation, Base.XMLPacket})
        found = Metadata(exif=tags, byte_order=reader.order, xmp=exif.content(tags, Base.XMLPacket))
    if IFD.Exif not in found.exif:
        with suppress(rawpy.LibRawError):
            if (preview := raw.extract_thumb()).format == rawpy.ThumbFormat.JPEG:
                inner = jpeg.metadata_of(preview.data, lost)
                found = inner if Base.Make in inner.exif else found
    if Base.Make not in found.exif:
        lost.append("EXIF other than exposure and date")
    if not (shot := raw.other).iso_speed:
        return found
    details = {
        Base.ExposureTime: exif.fraction(shot.shutter_speed),
        Base.FNumber: exif.fraction(round(shot.aperture, 1)),
        Base.ISOSpeedRatings: exif.shorts(min(round(shot.iso_speed), 65535)),
        Base.FocalLength: exif.fraction(shot.focal_length),
        Base.DateTimeOriginal: exif.text(f"{shot.timestamp:%Y:%m:%d %H:%M:%S}"),
    }
    known = {code: tag for code, tag in details.items() if tag.value[0]}
    if shot.timestamp.year < 1980:
        del known[Base.DateTimeOriginal]
    directory = exif.Tag(LONG, known | exif.child(found.exif, IFD.Exif))
    return replace(found, exif=found.exif | {IFD.Exif: directory})
