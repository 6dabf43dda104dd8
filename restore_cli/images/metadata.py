"""What a file says besides its pixels, in a form that any format can be written from."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, TiffTags
from PIL.ExifTags import IFD, Base

XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:\s*=\s*["']|>\s*))([1-8])""")
XMP_THUMBNAILS = re.compile(rb"<(x[am]p):Thumbnails>.*?</\1:Thumbnails>", re.DOTALL)
PHOTOSHOP_IPTC = 0x0404
RESOLUTION = (Base.XResolution, Base.YResolution)

# The first directory also describes how the old file stored its pixels, so we pick from it.
DESCRIPTIVE_TAGS = {
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.PageName),
    *(Base.Software, Base.DateTime, Base.Artist, Base.HostComputer, Base.Copyright),
    *(Base.WhitePoint, Base.PrimaryChromaticities, Base.Rating, Base.RatingPercent),
    Base.YCbCrPositioning,
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
    *(33550, 33922, 34264, 34735, 34736, 34737),  # GeoTIFF
}

# Pillow guesses the type of a tag that it does not know, and strict readers then skip the tag.
STANDARD_TYPES = {
    TiffTags.UNDEFINED: (
        *(Base.ComponentsConfiguration, Base.MakerNote, Base.UserComment, Base.FileSource),
        *(Base.SceneType, Base.CFAPattern),
    ),
    TiffTags.SIGNED_RATIONAL: (
        Base.ShutterSpeedValue,
        Base.BrightnessValue,
        Base.ExposureBiasValue,
    ),
}
for _type, _tags in STANDARD_TYPES.items():
    for _tag in _tags:
        TiffTags.TAGS_V2_GROUPS[IFD.Exif].setdefault(
            _tag, TiffTags.TagInfo(_tag, _tag.name, _type, 1)
        )


@dataclass(frozen=True)
class Metadata:
    icc: bytes | None = None
    cicp: tuple[int, int] | None = None
    """Primaries and transfer curve, as the code points of ITU-T H.273."""
    gamma: float | None = None
    nodata: float | None = None
    exif: Mapping[int, Any] = field(default_factory=dict)
    """Tags by number, with the Exif and GPS directories nested. No orientation, no thumbnail."""
    xmp: bytes | None = None
    iptc: bytes | None = None
    dpi: tuple[float, float] | None = None
    comment: bytes | None = None
    png_colour: tuple[tuple[bytes, bytes], ...] = ()
    png_text: tuple[tuple[bytes, bytes], ...] = ()
    heif_colour: Mapping[str, Any] | None = None

    def stripped(self) -> "Metadata":
        """Only what is needed to show the colours right."""
        return Metadata(icc=self.icc, png_colour=self.png_colour, heif_colour=self.heif_colour)

    def exif_for(self, size: tuple[int, int], *, with_dpi: bool = False) -> Image.Exif:
        """A fresh EXIF block for a picture of this size; empty if there is nothing to say."""
        exif = Image.Exif()
        exif.update(self.exif)
        if details := self.exif.get(IFD.Exif):
            sides = zip((Base.ExifImageWidth, Base.ExifImageHeight), size, strict=True)
            exif[IFD.Exif] = details | {tag: side for tag, side in sides if tag in details}
        if self.dpi and with_dpi:
            exif[Base.XResolution], exif[Base.YResolution] = self.dpi
            exif[Base.ResolutionUnit] = 2
        return exif


def collect(exif: Image.Exif, info: Mapping[Any, Any], **more: Any) -> Metadata:
    """The metadata of a file once it is upright, from its EXIF and Pillow's `info`."""
    tags: dict[int, Any] = {tag: _text(exif[tag]) for tag in DESCRIPTIVE_TAGS if tag in exif}
    for directory in (IFD.Exif, IFD.GPSInfo):
        if entries := exif.get_ifd(directory):
            tags[directory] = {tag: _text(value) for tag, value in entries.items()}
    if IFD.Interop in tags.get(IFD.Exif, {}):
        tags[IFD.Exif][IFD.Interop] = dict(exif.get_ifd(IFD.Interop))
    if xmp := info.get("xmp"):
        xmp = xmp.encode() if isinstance(xmp, str) else bytes(xmp)
        xmp = XMP_THUMBNAILS.sub(b"", XMP_ORIENTATION.sub(rb"\g<1>1", xmp))
    dpi = _dpi(exif, info)
    if tags and all(tag in exif for tag in RESOLUTION):
        sides = [exif[tag] for tag in RESOLUTION][:: -1 if orientation(exif) > 4 else 1]
        tags |= dict(zip(RESOLUTION, sides, strict=True))
        tags[Base.ResolutionUnit] = exif.get(Base.ResolutionUnit, 2)
    return Metadata(
        icc=info.get("icc_profile") or None,
        exif=tags,
        xmp=xmp or None,
        iptc=info.get("photoshop", {}).get(PHOTOSHOP_IPTC),
        dpi=(dpi[1], dpi[0]) if dpi and orientation(exif) > 4 else dpi,
        comment=info.get("comment") if isinstance(info.get("comment"), bytes) else None,
        heif_colour=info.get("nclx_profile"),
        **more,
    )


def orientation(exif: Image.Exif) -> int:
    value = exif.get(Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def _text(value: Any) -> Any:
    """Pillow reads text tags as Latin-1 and writes them as ASCII; bytes pass through intact."""
    return value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value


def _dpi(exif: Image.Exif, info: Mapping[Any, Any]) -> tuple[float, float] | None:
    per_unit = {2: 1.0, 3: 2.54}.get(exif.get(Base.ResolutionUnit, 2), 0)
    stated = [float(exif.get(tag, 0)) * per_unit for tag in RESOLUTION]
    for x, y in (info.get("dpi") or (0, 0), stated):
        if x > 0 and y > 0:
            return float(x), float(y)
    return None


def iptc_segment(iptc: bytes) -> bytes:
    """The JPEG segment that holds IPTC records: APP13 with a single Photoshop resource."""
    resource = b"8BIM" + struct.pack(">HHI", PHOTOSHOP_IPTC, 0, len(iptc)) + iptc
    body = b"Photoshop 3.0\0" + resource + b"\0" * (len(iptc) % 2)
    return b"\xff\xed" + struct.pack(">H", len(body) + 2) + body
