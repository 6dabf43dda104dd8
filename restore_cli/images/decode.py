"""The steps that every reader shares: header checks, colour modes and orientation."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from restore_cli.errors import ImageError
from restore_cli.images.metadata import Metadata
from restore_cli.images.picture import Picture

RAW_ADVICE = "is a camera raw file; export a 16-bit TIFF first"
TRUNCATED = "is truncated: the file ends before the picture does"
BAND_PIXELS = 1 << 20


def check_header(size: tuple[int, int], frames: int, max_megapixels: float) -> None:
    megapixels = size[0] * size[1] / 1e6
    if megapixels > max_megapixels:
        raise ImageError(
            f"is {size[0]}x{size[1]} ({megapixels:,.0f} megapixels), over the limit of "
            f"{max_megapixels:g}; --max-megapixels raises it"
        )
    check_frames(frames)


def check_frames(frames: int) -> None:
    if frames > 1:
        raise ImageError(f"has {frames} frames or pages; save each as a file of its own first")


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """An upright view of pixels that were stored with this EXIF orientation."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    return np.ascontiguousarray(_turned(np.atleast_3d(pixels), orientation))


def from_pillow(image: Image.Image, metadata: Metadata, *, orientation: int) -> Picture:
    """Any Pillow mode as grey or RGB, with alpha if it had transparency."""
    notes: tuple[str, ...] = ()
    if image.mode in ("CMYK", "LAB"):
        how = " through its profile" if metadata.icc and image.mode == "CMYK" else ""
        notes = (f"{image.mode} was converted to sRGB{how}",)
        image = (
            _through_profile(image, metadata.icc) if how and metadata.icc else image.convert("RGB")
        )
        metadata = replace(metadata, icc=None)
    if image.mode == "F" or image.mode.startswith("I"):
        deep = np.asarray(image)
        if image.mode == "I" and not 0 <= deep.min() <= deep.max() <= 65535:
            raise ImageError("32-bit integer samples are not supported; use 16-bit or float")
        deep = deep.astype(np.float32 if image.mode == "F" else np.uint16)
        return Picture(upright(deep, orientation), metadata)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    width, height = image.size
    shape = (width, height) if orientation > 4 else (height, width)
    pixels = np.empty((*shape, len(mode)), np.uint8)
    # Band by band, because np.asarray(image) holds two more copies of the whole picture.
    stored = _turned(pixels, {6: 8, 8: 6}.get(orientation, orientation))
    step = max(1, BAND_PIXELS // width)
    for top in range(0, height, step):
        band = image.crop((0, top, width, min(top + step, height)))
        band = band if band.mode == mode else band.convert(mode)
        stored[top : top + step] = np.atleast_3d(np.asarray(band))
    return Picture(pixels, metadata, notes=notes)


def _through_profile(image: Image.Image, icc: bytes) -> Image.Image:
    from PIL import ImageCms

    source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(icc)), ImageCms.createProfile("sRGB")
    converted = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB")
    assert converted is not None  # None only when converting in place
    return converted
