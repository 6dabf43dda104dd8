"""What a file says besides its pixels, kept true of the picture that is written."""

import re
import struct
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL.ExifTags import IFD, Base

from restore_cli.images import exif, geo, xmp
from restore_cli.images.exif import Directory

RESOLUTION = (Base.XResolution, Base.YResolution)
COLOUR = ("icc", "cicp", "gamma", "chromaticities")
PREVIEW, POSITIONS = "embedded preview", "positions of faces and subjects"

# The first directory also describes how the old file stored its pixels, so we pick from it.
DESCRIPTIVE_TAGS = {
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.PageName),
    *(Base.Software, Base.DateTime, Base.Artist, Base.HostComputer, Base.Copyright),
    *(Base.WhitePoint, Base.PrimaryChromaticities, Base.Rating, Base.RatingPercent),
    *(Base.YCbCrPositioning, IFD.Exif, IFD.GPSInfo),
    *range(Base.CustomRendered, Base.SubjectDistanceRange + 1),  # some cameras misplace these
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
}
# A JPEG's frame header, which is there even when a camera has mangled the first bytes; other
# signatures; and JPEG and PNG as base 64 and as hex.
EMBEDDED_PICTURE = re.compile(
    rb"\xff[\xc0-\xc2]\x00[\x0b\x11\x14]\x08|\x89PNG\r\n|WEBPVP8|GIF8[79]a|ftyp(?:hei|avi|mif)"
    rb"|/9j/[247][A-Za-z0-9+/]{9}|iVBORw0KGgo|ffd8ff(?:e[01]|db)[0-9a-f]{24}"
)
# XMP properties, by namespace and name, that hold or promise a part that the output lacks.
XMP_PARTS = {
    r"camera/(MotionPhoto|MicroVideo)": "video",
    r"hdr-gain-map|HDRGainMap|pixeldatainfo": "gain map",
    r"google\.com/photos/(1\.0/(depthmap|focus)|dd/)": "depth map",
    r"google\.com/photos/1\.0/(image|audio)/": "second picture or sound",
    # These go without a word of their own.
    r"google\.com/photos/1\.0/container|xmp/note/HasExtendedXMP|xap/1\.0/Thumbnails": "",
}
XMP_POSITIONS = re.compile(
    r"schemas/regions/|photo/1\.2/RegionInfo|ImageRegion$|exif/1\.0/Subject(Area|Location)"
    r"|1\.0/panorama/"
)
XMP_SIZES = re.compile(r"exif/1\.0/Pixel[XY]Dimension|tiff/1\.0/Image(Width|Length)")
SUBJECT_AREA, SUBJECT_LOCATION = 0x9214, 0xA214
IPTC_RECORD = 0x0404
CLIPPING_PATHS = range(2000, 2998)


@dataclass(frozen=True)
class Metadata:
    icc: bytes | None = None
    cicp: tuple[int, int] | None = None
    """Primaries and transfer curve, as the code points of ITU-T H.273."""
    gamma: float | None = None
    """The power that turns samples into light, such as 2.2."""
    chromaticities: tuple[float, ...] | None = None
    """The x and y of white, red, green and blue."""
    exif: Directory = field(default_factory=dict)
    """No orientation and no thumbnail."""
    byte_order: str = "<"
    """Of the EXIF; a maker note can only be read in the order that it was written in."""
    xmp: bytes | None = None
    iptc: bytes | None = None
    dpi: tuple[float, float] | None = None
    comment: bytes | None = None
    text: tuple[tuple[bytes, bytes], ...] = ()
    """PNG's text chunks: type and body."""
    geo: Directory = field(default_factory=dict)
    calibration: Directory = field(default_factory=dict)
    """A TIFF's pixel size, where that is not given in inches."""
    nodata: float | None = None

    def stripped(self) -> "Metadata":
        """Only what is needed to show the colours right."""
        return Metadata(**{name: getattr(self, name) for name in COLOUR})

    @property
    def orientation(self) -> int:
        value = exif.number(self.exif, Base.Orientation, xmp.orientation(self.xmp))
        return int(value) if value in range(1, 9) else 1

    def without_tags(self, *codes: int) -> Self:
        """Less these tags of the Exif directory."""
        old = exif.child(self.exif, IFD.Exif)
        tags = {code: tag for code, tag in self.exif.items() if code != IFD.Exif}
        if details := {code: tag for code, tag in old.items() if code not in codes}:
            tags[IFD.Exif] = self.exif[IFD.Exif]._replace(value=details)
        return replace(self, exif=tags)

    def without_maker_note(self, lost: list[str]) -> Self:
        if Base.MakerNote in exif.child(self.exif, IFD.Exif):
            lost.append("maker note")
        return self.without_tags(Base.MakerNote)

    def without_positions(self, lost: list[str]) -> Self:
        """For a picture that was cut or turned."""

        def rule(name: str, _: str) -> str | None:
            return (
                POSITIONS if XMP_POSITIONS.search(name) else "" if XMP_SIZES.search(name) else None
            )

        kept = self.without_tags(SUBJECT_AREA, SUBJECT_LOCATION)
        if kept.exif != self.exif:
            lost.append(POSITIONS)
        return replace(kept, xmp=xmp.without(self.xmp, rule, lost))

    def cropped(self, x: int, y: int, lost: list[str]) -> Self:
        """The maker note goes too: it may hold the whole scene in a form that we do not know."""
        kept = self.without_positions(lost).without_maker_note(lost)
        return replace(
            kept, geo=geo.shifted(self.geo, x, y), calibration=geo.shifted(self.calibration, x, y)
        )

    def cleaned(self, lost: list[str]) -> Self:
        """A file's metadata -> that of its upright main picture alone."""
        turn, stated = self.orientation, filter(None, (self.dpi, self._exif_dpi()))
        dpi = next((dpi for dpi in stated if all(0 < side < 1e7 for side in dpi)), None)
        tags = {code: tag for code, tag in self.exif.items() if code in DESCRIPTIVE_TAGS}
        if tags and all(code in self.exif for code in RESOLUTION):
            sides = [self.exif[code] for code in RESOLUTION][:: -1 if turn > 4 else 1]
            tags |= dict(zip(RESOLUTION, sides, strict=True))
            tags[Base.ResolutionUnit] = self.exif.get(Base.ResolutionUnit, exif.shorts(2))
        kept = replace(
            self,
            exif=_without_pictures(tags, lost),
            xmp=xmp.without(self.xmp and xmp.upright(self.xmp), _missing_part, lost),
            iptc=unless_picture(self.iptc, "IPTC", lost),
            comment=unless_picture(self.comment, "comment", lost),
            dpi=(dpi[1], dpi[0]) if dpi and turn > 4 else dpi,
        )
        if turn > 1 and self.geo:
            lost.append("georeferencing")
        return replace(kept.without_positions(lost), geo={}) if turn > 1 else kept

    def _exif_dpi(self) -> tuple[float, float]:
        unit = exif.number(self.exif, Base.ResolutionUnit, 2)
        per_unit = 1 if unit == 2 else 2.54 if unit == 3 else 0
        x, y = (exif.number(self.exif, code) * per_unit for code in RESOLUTION)
        return x, y

    def tags_for(self, size: tuple[int, int], *, with_dpi: bool = True) -> Directory:
        """The EXIF of a picture of this size."""
        tags = dict(self.exif)
        if details := exif.child(tags, IFD.Exif):
            sides = zip((Base.ExifImageWidth, Base.ExifImageHeight), size, strict=True)
            details = details | {code: exif.longs(side) for code, side in sides if code in details}
            tags[IFD.Exif] = tags[IFD.Exif]._replace(value=details)
        if self.dpi and with_dpi:
            tags |= dict(zip(RESOLUTION, map(exif.fraction, self.dpi), strict=True))
            tags[Base.ResolutionUnit] = exif.shorts(2)
        return tags

    def exif_block(self, size: tuple[int, int], *, with_dpi: bool = True) -> bytes:
        """Without a prefix; empty if there is nothing to say."""
        tags = self.tags_for(size, with_dpi=with_dpi)
        return exif.serialise(tags, self.byte_order) if tags else b""


def unless_picture(data: bytes | None, name: str, lost: list[str]) -> bytes | None:
    """The one test that everything copied from a file passes: it holds no picture."""
    if data and (EMBEDDED_PICTURE.search(data) or _holds_pixels(data)):
        lost.append(f"{name} (it may hold a preview)")
        return None
    return data or None


def _holds_pixels(data: bytes) -> bool:
    """An uncompressed picture has no signature, but for three blocks on end each byte resembles
    that of the next pixel. Tables of settings are sparse or repeat; ciphers resemble nothing."""
    if not re.search(rb"[\0-\x08\x0e-\x1a\xf8-\xff]", data.rstrip(b"\0")):  # it is text
        return False
    run = 0
    for block in np.frombuffer(data, np.uint8, len(data) // 512 * 512).reshape(-1, 512):
        x = block - block.mean()
        is_dense = (block[12:] != block[:-12]).mean() > 0.4 and np.count_nonzero(block) > 300
        is_smooth = is_dense and max(x[step:] @ x[:-step] for step in (1, 2, 3, 4, 6)) > x @ x / 2
        if (run := run + 1 if is_smooth else 0) == 3:
            return True
    return False


def _without_pictures(tags: Directory, lost: list[str]) -> Directory:
    kept = {}
    for code, tag in tags.items():
        name = "maker note" if code == Base.MakerNote else f"EXIF tag {code}"
        if isinstance(tag.value, dict):
            if inner := _without_pictures(tag.value, lost):
                kept[code] = tag._replace(value=inner)
        elif unless_picture(exif.packed(tag, "<"), name, lost):
            kept[code] = tag
    return kept


def _missing_part(name: str, value: str) -> str | None:
    for pattern, part in XMP_PARTS.items():
        if re.search(pattern, name):
            return part
    return PREVIEW if EMBEDDED_PICTURE.search(value.encode()) else None


def iptc_from_photoshop(resources: bytes, lost: list[str]) -> bytes | None:
    """Photoshop's other resources are its own settings, and a thumbnail."""
    at, iptc = 0, None
    while resources.startswith(b"8BIM", at) and at + 12 <= len(resources):
        code, name_length = struct.unpack_from(">HB", resources, at + 4)
        at += 12 + name_length // 2 * 2
        size = int.from_bytes(resources[at - 4 : at])
        if code == IPTC_RECORD:
            iptc = resources[at : at + size]
        elif code in CLIPPING_PATHS:
            lost.append("Photoshop paths")
        at += size + size % 2
    return iptc


def iptc_to_photoshop(iptc: bytes) -> bytes:
    return b"8BIM" + struct.pack(">HHI", IPTC_RECORD, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)


def notes_for(lost: list[str]) -> tuple[str, ...]:
    names = ", ".join(filter(None, dict.fromkeys(lost)))
    return (f"not kept: {names}",) if names else ()
