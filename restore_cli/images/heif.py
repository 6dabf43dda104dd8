"""HEIC, through the optional pillow-heif."""

from types import ModuleType
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from restore_cli.errors import ImageError
from restore_cli.images import decode, metadata
from restore_cli.images.picture import Picture

BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def _library() -> ModuleType:
    try:
        import pillow_heif
    except ImportError:
        raise ImageError("HEIC needs an extra package: pip install pillow-heif") from None
    return pillow_heif


def read(file: BinaryIO, max_megapixels: float) -> Picture:
    heif = _library().open_heif(file, convert_hdr_to_8bit=False)
    decode.check_header(heif.size, len(heif), max_megapixels)
    exif = Image.Exif()
    exif.load(heif.info.get("exif") or b"")
    exif.pop(Base.Orientation, None)  # libheif has applied the container's, which is the one
    extras = heif.info.get("aux") or heif.info.get("depth_images")
    return Picture(
        np.atleast_3d(np.array(heif)),
        metadata.collect(exif, heif.info),
        format="HEIF",
        lossless=heif.info.get("nclx_profile", {}).get("matrix_coefficients") == 0,
        notes=("its depth or gain map was not kept",) if extras else (),
    )


def write(picture: Picture, file: BinaryIO, quality: int | None) -> None:
    """With no `quality`, losslessly."""
    pixels, found = picture.pixels, picture.metadata
    mode = ("L", "LA", "RGB", "RGBA")[pixels.shape[2] - 1]
    if pixels.dtype == np.uint16:
        mode = "I;16" if mode == "L" else f"{mode};16"
    heif = _library().from_bytes(mode, picture.size, pixels.tobytes())
    exif = found.exif_for(picture.size, with_dpi=True)
    given = {
        "icc_profile": found.icc,
        "nclx_profile": found.heif_colour,
        "xmp": found.xmp,
        "exif": exif.tobytes() if exif else None,
    }
    heif.info.update({key: value for key, value in given.items() if value})
    coding = {"quality": quality} if quality else {"quality": -1, "matrix_coefficients": 0}
    heif.save(file, chroma=444, **coding)
