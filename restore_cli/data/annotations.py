"""Data sets for segmentation: pictures, their masks, and a `classes.txt`."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from restore_cli import images
from restore_cli.data import datasets
from restore_cli.data.datasets import Pair
from restore_cli.errors import ImageError, UsageError
from restore_cli.masks import classes as class_lists
from restore_cli.masks.classes import IGNORED, Classes

PICTURE_FOLDERS = ("images", "image", "img", "imgs", "img_dir", "jpegimages", "leftimg8bit")
MASK_FOLDERS = ("labels", "masks", "annotations", "ann_dir", "gtfine", "segmentationclasscontext")
ENDINGS = re.compile(r"_(leftImg8bit|gtFine_labelTrainIds|mask|label|labels|segmented)$")
BY_PRODUCTS = ("_gtFine_color", "_gtFine_instanceIds", "_gtFine_labelIds")


class Annotated(NamedTuple):
    folder: Path
    pairs: list[Pair]
    """Each picture as the input, and its mask as the target."""
    classes: Classes | None
    ignored: Collection[int]


def find(folder: Path | None, pictures: Path | None = None, masks: Path | None = None) -> Annotated:
    """The two folders are looked for inside `folder`, unless they are given."""
    if folder is None and not (pictures and masks):
        raise UsageError("Name the data set's folder, or both --input and --target.")
    pictures = _inside(folder, pictures, PICTURE_FOLDERS)
    masks = _inside(folder, masks, MASK_FOLDERS)
    shown, annotated = by_name(pictures), by_name(masks)
    for name in sorted(shown.keys() ^ annotated.keys()):
        if name in shown:
            raise UsageError(f"{shown[name]} has no mask in {masks}.")
        raise UsageError(f"{annotated[name]} has no picture in {pictures}.")
    pairs = [Pair(name, path, annotated[name]) for name, path in shown.items()]
    folder = folder or masks.parent
    listed = folder / "classes.txt"
    return Annotated(folder, pairs, *(class_lists.read(listed) if listed.exists() else (None, ())))


def _inside(folder: Path | None, given: Path | None, usual: tuple[str, ...]) -> Path:
    if given:
        return folder / given if folder and (folder / given).exists() else given
    if not (folder and folder.is_dir()):
        raise UsageError(f"{folder} is not a folder.")
    present = {path.name.lower(): path for path in folder.iterdir()}
    if found := next((present[name] for name in usual if name in present), None):
        return found
    raise UsageError(f"{folder} has no folder named {usual[0]}.")


def by_name(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in datasets.pictures(folder):
        stem = str(PurePosixPath(name).with_suffix(""))
        if not stem.endswith(BY_PRODUCTS):
            other = found.setdefault(ENDINGS.sub("", stem), folder / name)
            if other != folder / name:
                raise UsageError(f"{other} and {folder / name} have the same name.")
    return found


def read(path: Path, classes: Classes, ignored: Collection[int]) -> np.ndarray:
    """Uint8 (H, W) indices into `classes`. 255 is ignored too, unless it is a class's value."""
    values = images.read_mask(path).values
    meaning = dict.fromkeys([*ignored, IGNORED], IGNORED)
    meaning |= {entry.value: index for index, entry in enumerate(classes)}
    if strange := set(np.bincount(values.ravel()).nonzero()[0].tolist()) - meaning.keys():
        raise ImageError(f"{path}: has the value {min(strange)}, which stands for no class")
    return np.array([meaning.get(value, IGNORED) for value in range(256)], np.uint8)[values]


def check_size(name: object, pixels: np.ndarray, mask_name: object, mask: np.ndarray) -> None:
    if pixels.shape[:2] != mask.shape:
        sizes = (f"{x.shape[1]}x{x.shape[0]}" for x in (pixels, mask))
        raise ImageError(f"{name} is {next(sizes)}, but {mask_name} is {next(sizes)}.")
