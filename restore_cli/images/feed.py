"""Picture -> the float tiles that a network is given."""

import cv2
import numpy as np

from restore_cli.images.picture import Picture, convert_depth


def as_given(picture: Picture, *, clip: bool) -> np.ndarray:
    """Float32 colour, (H, W, 1 or 3). Fully transparent pixels take the colour of the nearest
    visible one, so that what they hide cannot bleed into a fringe."""
    colour = convert_depth(picture.colour, np.float32)
    if clip and picture.pixels.dtype.kind == "f":
        colour = np.nan_to_num(colour.clip(0, 1), copy=False)
    if picture.alpha is not None and (hidden := picture.alpha == 0).any() and not hidden.all():
        _, nearest = cv2.distanceTransformWithLabels(
            hidden.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        colour = colour[~hidden][nearest - 1]  # labels count the visible pixels row by row, from 1
    return colour


def reduced(picture: Picture, height: int, width: int) -> Picture:
    pixels = picture.pixels
    if pixels.dtype.kind == "f":
        pixels = convert_depth(pixels, np.float32)
    small = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return Picture(small.reshape(height, width, -1))


def for_labelling(picture: Picture, height: int, width: int, *, smooth: bool) -> np.ndarray:
    """Float32 RGB of that size. It is resized in 8 bits, as SETR's protocol has it."""
    with np.errstate(invalid="ignore"):
        pixels = convert_depth(picture.pixels, np.uint8)
    method = cv2.INTER_AREA if smooth and height < len(pixels) else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)
    return Picture(as_given(Picture(resized), clip=True)).rgb.copy()


def has_highlights(pixels: np.ndarray) -> bool:
    """Whether a float array is brighter than white in earnest, not just through unclipped noise."""
    brightest = pixels.max()
    if not 1 < brightest <= 2.25:
        return not brightest <= 1  # true for NaN too, which must be kept from the network
    return bool(cv2.blur(convert_depth(pixels, np.float32), (9, 9)).max() > 1.15)
