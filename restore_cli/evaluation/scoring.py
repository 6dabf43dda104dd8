"""What differs between scoring pictures and masks: reading, running, measuring and showing."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np

from restore_cli import images
from restore_cli.data import annotations, datasets
from restore_cli.data.datasets import Dataset
from restore_cli.data.pairing import Pair
from restore_cli.errors import ImageError, UsageError, reason
from restore_cli.evaluation import metrics
from restore_cli.evaluation.protocols import MaskProtocol, Protocol
from restore_cli.images import Picture, convert_depth
from restore_cli.masks.classes import IGNORED, key

SQUARE_MULTIPLE = 128
SOTS_FRAME = 10
PREVIEW_SIDE = 480

Scores = dict[str, Any]
Preview = tuple[np.ndarray | None, np.ndarray]


class PictureScorer:
    """Works on float (H, W, C) arrays. `model` is a restorer, or None for another tool's files."""

    def __init__(self, task: str, protocol: Protocol, model: Any) -> None:
        self.task, self.protocol, self.model = task, protocol, model
        self.grey = bool(model) and model.engine.network.in_channels == 1
        self.notes = {"the model is grey, so the pictures were made grey"} if self.grey else set()

    def load(self, pair: Pair) -> tuple[Any, np.ndarray]:
        target = self.read(pair.target, pair)
        if pair.input is None:
            sigma, seed = self.protocol.sigma, self.protocol.seed
            return None if sigma is None else target + _noise(target.shape, sigma, seed), target
        damaged = self.read(pair.input, pair)
        inner = target[SOTS_FRAME:-SOTS_FRAME, SOTS_FRAME:-SOTS_FRAME]
        if self.task == "dehaze" and inner.shape[:2] == damaged.shape[:2]:
            self.notes.add(f"targets lost a frame of {SOTS_FRAME} pixels, as SOTS indoor's must")
            target = inner
        annotations.check_size(pair.input, damaged, pair.target, target)
        return damaged, target

    def read(self, path: Path, _: Pair) -> np.ndarray:
        pixels = datasets.read(path).colour
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ImageError(f"{path}: has values that are not numbers")
        if pixels.dtype.kind == "f" and (mean := pixels.mean(dtype=np.float32)) > 2:
            raise ImageError(f"{path}: averages {mean:.0f}, but floats are scored with white at 1")
        if pixels.dtype not in (np.uint8, np.uint16):
            pixels = convert_depth(pixels, np.float32)
        if self.grey and pixels.shape[2] == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return convert_depth(pixels, np.float32)

    def predict(self, damaged: np.ndarray) -> tuple[np.ndarray, int | None]:
        framed, inner = _square(damaged) if self.protocol.padding == "square" else (damaged, ())
        result = self.model.restore(Picture(framed), clip=False)
        return result.picture.pixels[inner], result.tiles

    def score(self, damaged: np.ndarray | None, output: np.ndarray, target: np.ndarray) -> Scores:
        annotations.check_size("the result", output, "its target", target)
        # Beside each other, but never beside the model, whose time would suffer.
        with ThreadPoolExecutor(1) as helper:
            before = helper.submit(self._compare, damaged, target)
            if self.protocol.rounded:
                output = convert_depth(convert_depth(output, np.uint8), np.float32)
            figures = (*self._compare(output, target), *before.result())
        return dict(zip(self.protocol.measures, figures, strict=True))

    def merit(self, row: Scores) -> float:
        return row["psnr"] - (row["input_psnr"] or 0)

    def summary(self, rows: Sequence[Scores]) -> tuple[Scores, Scores | None]:
        columns = {name: [row[name] for row in rows] for name in self.protocol.measures}
        return {name: None if None in x else fmean(x) for name, x in columns.items()}, None

    def preview(self, _: Pair, damaged: Any, output: np.ndarray, _target: np.ndarray) -> Preview:
        """The centres of the input and the result."""
        top, left = (max(0, (side - PREVIEW_SIDE) // 2) for side in output.shape[:2])
        centre = np.s_[top : top + PREVIEW_SIDE, left : left + PREVIEW_SIDE]
        before = None if damaged is None else convert_depth(damaged[centre], np.uint8)
        return before, convert_depth(output[centre], np.uint8)

    def _compare(self, image: np.ndarray | None, target: np.ndarray) -> tuple[Any, Any]:
        if image is None:
            return None, None
        protocol = self.protocol
        both = [np.ascontiguousarray(x) for x in np.broadcast_arrays(image, target)]
        if protocol.channel == "y":
            both = [metrics.luma(x, rounded=protocol.rounded) for x in both]
        if protocol.align:
            both = [*metrics.aligned(both[0], both[1], reach=protocol.align)]
        border = max(0, protocol.border - protocol.align)
        edge = slice(border, -border or None)
        image, target = (np.ascontiguousarray(x[edge, edge]) for x in both)
        ssim = metrics.ssim(image, target, protocol.ssim, data_range=protocol.ssim_range)
        return metrics.psnr(image, target), ssim


class MaskScorer:
    """Works on (H, W) indices into the set's classes. The means are over all pixels of the set,
    as papers give them. `model` is a segmenter, or None for another tool's files."""

    def __init__(self, dataset: Dataset, protocol: MaskProtocol, model: Any) -> None:
        self.protocol, self.classes, self.model = protocol, protocol.classes, model
        self.notes = set[str]()
        self.counts = np.zeros((len(self.classes), len(self.classes) + 1), np.int64)
        if model:
            names = {
                i: entry.name for i, entry in [*enumerate(model.classes), *model.known.items()]
            }
            if unknown := {key(c.name) for c in self.classes} - set(map(key, names.values())):
                raise UsageError(
                    f"{model.name} cannot be scored on {dataset.folder}: "
                    f"it lacks {len(unknown)} of the set's classes, such as '{min(unknown)}'."
                )
            self.translation = self._translation(names)

    def load(self, pair: Pair) -> tuple[Any, np.ndarray]:
        truth = annotations.read(pair.target, self.classes, self.protocol.ignored)
        if not (self.model and pair.input):
            return None, truth
        picture = datasets.read(pair.input)
        annotations.check_size(pair.input, picture.pixels, pair.target, truth)
        return picture, truth

    def read(self, path: Path, pair: Pair) -> np.ndarray:
        """By its legend; else as indices from 0 if only it has a palette; else like the truth."""
        mask, legend = images.read_mask(path), path.with_suffix(".json")
        if legend.exists():
            try:
                names = {c["index"]: c["name"] for c in json.loads(legend.read_bytes())["classes"]}
                return self._translation(names)[mask.values]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ImageError(f"{legend}: is not a legend ({reason(error)})") from error
        if mask.has_palette and not images.read_mask(pair.target).has_palette:
            if any(index != entry.value for index, entry in enumerate(self.classes)):
                self.notes.add("palette results with no legend were read as indices from 0")
            return mask.values
        return annotations.read(path, self.classes, self.protocol.ignored)

    def predict(self, picture: Picture) -> tuple[np.ndarray, int | None]:
        return self.translation[self.model(picture).labels], None

    def score(self, _: object, predicted: np.ndarray, truth: np.ndarray) -> Scores:
        annotations.check_size("the result", predicted, "its mask", truth)
        self.counts += (counts := metrics.confusion(predicted, truth, count=len(self.classes)))
        return self._figures(counts)

    def merit(self, row: Scores) -> float:
        return row["miou"]

    def summary(self, _: Sequence[Scores]) -> tuple[Scores, Scores | None]:
        names = (entry.name for entry in self.classes)
        class_iou = dict(zip(names, metrics.class_iou(self.counts), strict=True))
        return self._figures(self.counts), class_iou

    def preview(self, pair: Pair, picture: Any, output: np.ndarray, truth: np.ndarray) -> Preview:
        """The whole picture, tinted by the true classes and by the predicted ones."""
        assert pair.input
        scale = min(1, PREVIEW_SIDE / max(truth.shape))
        size = [max(1, round(side * scale)) for side in truth.shape[::-1]]
        pixels = convert_depth((picture or datasets.read(pair.input)).rgb, np.uint8)
        plain = cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
        colours = np.zeros((256, 3), np.uint8)
        colours[: len(self.classes)] = [entry.rgb for entry in self.classes]

        def tinted(labels: np.ndarray) -> np.ndarray:
            small = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
            return cv2.addWeighted(plain, 0.4, colours[small.astype(np.uint8)], 0.6, 0)

        return tinted(truth), tinted(output)

    def _figures(self, counts: np.ndarray) -> Scores:
        return {"miou": metrics.mean_iou(counts), "pixel_accuracy": metrics.pixel_accuracy(counts)}

    def _translation(self, names: dict[int, str]) -> np.ndarray:
        """A table from these indices to those of the set's classes with the same names."""
        known = {key(entry.name): index for index, entry in enumerate(self.classes)}
        return np.array([known.get(key(names.get(i, "")), IGNORED) for i in range(256)], np.uint8)


@lru_cache(2)
def _noise(shape: tuple[int, ...], sigma: float, seed: int) -> np.ndarray:
    """As Restormer's scripts draw it: the legacy generator, reset for each picture."""
    return np.random.RandomState(seed).normal(0, sigma / 255, shape).astype(np.float32)


def _square(pixels: np.ndarray) -> tuple[np.ndarray, tuple[slice, ...]]:
    """The picture in the centre of a black square, as Uformer's authors test, and where it lies."""
    side = math.ceil(max(pixels.shape[:2]) / SQUARE_MULTIPLE) * SQUARE_MULTIPLE
    inner = tuple(slice((side - n) // 2, (side - n) // 2 + n) for n in pixels.shape[:2])
    square = np.zeros((side, side, pixels.shape[2]), pixels.dtype)
    square[inner] = pixels
    return square, inner
