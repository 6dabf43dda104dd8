"""Tags that say where a TIFF's pixels are and how large: GeoTIFF's, GDAL's and ImageJ's."""

import re

from PIL.ExifTags import Base

from restore_cli.images import exif
from restore_cli.images.exif import Directory

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC = 33550, 33922, 34264, 50844
GDAL_METADATA, GDAL_NODATA = 42112, 42113
TAGS = {PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC, GDAL_METADATA, 34735, 34736, 34737}
STATISTICS = re.compile(rb'\s*<Item name="STATISTICS_[^<]*</Item>')
IMAGEJ_ORIGIN = re.compile(rb"^([xy])origin=(-?\d+\.?\d*)$", re.MULTILINE)


def collect(tags: Directory) -> Directory:
    """Without GDAL's statistics, which describe the old pixels."""
    geo = {code: tag for code, tag in tags.items() if code in TAGS}
    if items := exif.content(geo, GDAL_METADATA):
        geo[GDAL_METADATA] = geo[GDAL_METADATA]._replace(value=STATISTICS.sub(b"", items))
    return geo


def shifted(tags: Directory, x: int, y: int) -> Directory:
    """For a picture whose corner was at pixel (x, y)."""
    scale, ties, matrix, rpc = (
        list(tags[code].value) if code in tags else []
        for code in (PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC)
    )
    if len(ties) == 6 and len(scale) > 1:
        ties[3:5] = ties[3] + x * scale[0], ties[4] - y * scale[1]
    else:
        ties[::6], ties[1::6] = [i - x for i in ties[::6]], [j - y for j in ties[1::6]]
    for row in range(0, len(matrix) - 3, 4):
        matrix[row + 3] += matrix[row] * x + matrix[row + 1] * y
    if len(rpc) > 3:
        rpc[2:4] = rpc[2] - y, rpc[3] - x
    moved = {TIE_POINTS: ties, TRANSFORMATION: matrix, RPC: rpc}
    tags = tags | {code: exif.doubles(*values) for code, values in moved.items() if values}
    if description := exif.content(tags, Base.ImageDescription):
        description = IMAGEJ_ORIGIN.sub(
            lambda m: b"%sorigin=%r" % (m[1], float(m[2]) - (x if m[1] == b"x" else y)), description
        )
        tags[Base.ImageDescription] = tags[Base.ImageDescription]._replace(value=description)
    return tags
