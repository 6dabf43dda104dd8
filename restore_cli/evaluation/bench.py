"""Scores one model, or another tool's outputs, on the pairs of a data set."""

import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from restore_cli import images
from restore_cli.data.pairing import Pair
from restore_cli.errors import ImageError
from restore_cli.evaluation import metrics
from restore_cli.evaluation.protocols import Protocol
from restore_cli.images import Picture, convert_depth
from restore_cli.system import machine
from restore_cli.weights.catalog import Score

if TYPE_CHECKING:
    from restore_cli.api import Restorer

SQUARE_MULTIPLE = 128
SOTS_FRAME = 10
SCORES = ("psnr", "ssim", "input_psnr", "input_ssim")


@dataclass(frozen=True)
class Row:
    name: str
    psnr: float
    ssim: float
    input_psnr: float | None
    input_ssim: float | None
    seconds: float | None
    megapixels: float
    tiles: int | None


class Case(NamedTuple):
    """One scored picture, as float (H, W, C) arrays."""

    row: Row
    input: np.ndarray | None
    output: np.ndarray


@dataclass
class Report:
    task: str
    model: str
    protocol: Protocol
    weights_sha256: str | None = None
    device: str | None = None
    precision: str | None = None
    published: Score | None = None
    peak_memory_mb: int | None = None
    notes: set[str] = field(default_factory=set)
    rows: list[Row] = field(default_factory=list)

    @property
    def mean(self) -> dict[str, Any]:
        columns = {key: [getattr(row, key) for row in self.rows] for key in SCORES}
        return {key: None if None in values else fmean(values) for key, values in columns.items()}

    @property
    def seconds_per_megapixel(self) -> float | None:
        seconds = sum(row.seconds or 0 for row in self.rows)
        return seconds / sum(row.megapixels for row in self.rows) or None

    @property
    def remarks(self) -> list[str]:
        tiled = sum((row.tiles or 1) > 1 for row in self.rows)
        return sorted(self.notes) + [f"{tiled} of {len(self.rows)} pictures were tiled"] * bool(
            tiled
        )

    def as_json(self) -> dict[str, Any]:
        record = asdict(self)
        rows = record.pop("rows")
        return record | {
            "notes": self.remarks,
            "seconds_per_megapixel": self.seconds_per_megapixel,
            "images": rows,
            "mean": self.mean,
        }


def published_score(scores: Sequence[Score], folder: Path, sigma: float | None) -> Score | None:
    """The score whose data set is named by the folder or the ones just above it."""

    def words(text: str) -> set[str]:
        return set(re.findall("[a-z0-9]+", text.lower()))

    here = words(" ".join(folder.resolve().parts[-3:]))
    return next((s for s in scores if words(s.dataset) <= here and s.sigma == sigma), None)


@lru_cache(2)
def noise(shape: tuple[int, ...], sigma: float, seed: int) -> np.ndarray:
    """As Restormer's scripts draw it: the legacy generator, reset for each picture."""
    return np.random.RandomState(seed).normal(0, sigma / 255, shape).astype(np.float32)


class Bench:
    def __init__(self, task: str, pairs: Sequence[Pair], protocol: Protocol) -> None:
        self.task, self.pairs, self.protocol = task, pairs, protocol

    def score_model(self, restorer: "Restorer", on_case: Callable[[Case], None]) -> Report:
        report = Report(self.task, restorer.name, self.protocol, restorer.weights_sha256)
        report.device, report.precision = restorer.device, restorer.precision
        restorer(np.zeros((64, 64, 3), np.uint8))  # start-up is not the first picture's time

        def restore(_: int, damaged: np.ndarray | None) -> tuple[np.ndarray, float, int]:
            assert damaged is not None
            started = time.perf_counter()
            framed, inner = _square(damaged) if self.protocol.padding == "square" else (damaged, ())
            result = restorer.restore(Picture(framed), clip=False)
            return result.picture.pixels[inner], time.perf_counter() - started, result.tiles

        grey = restorer.engine.network.in_channels == 1
        with machine.PeakMemory() as peak:
            self._score(report, restore, on_case, grey=grey)
        report.peak_memory_mb = round(peak.bytes / 1e6)
        return report

    def score_files(self, name: str, files: list[Path], on_case: Callable[[Case], None]) -> Report:
        report = Report(self.task, name, self.protocol)
        self._score(report, lambda index, _: (_read(files[index]), None, None), on_case, grey=False)
        return report

    def _score(
        self,
        report: Report,
        restore: Callable[[int, np.ndarray | None], tuple[np.ndarray, float | None, int | None]],
        on_case: Callable[[Case], None],
        *,
        grey: bool,
    ) -> None:
        if grey:
            report.notes.add("the model is grey, so the pictures were made grey")
        # Beside each other, but never beside the model, whose time would suffer.
        with ThreadPoolExecutor(1) as helper:
            for index, pair in enumerate(self.pairs):
                damaged, target = self._load(pair, report, grey)
                output, seconds, tiles = restore(index, damaged)
                try:
                    before = helper.submit(self._compare, damaged, target)
                    if self.protocol.rounded:
                        output = convert_depth(convert_depth(output, np.uint8), np.float32)
                    psnr, ssim = self._compare(output, target)
                    scores = (psnr, ssim, *before.result())
                except ImageError as error:
                    raise ImageError(f"{pair.name}: {error}") from error
                row = Row(pair.name, *scores, seconds, math.prod(target.shape[:2]) / 1e6, tiles)
                report.rows.append(row)
                on_case(Case(row, damaged, output))

    def _load(self, pair: Pair, report: Report, grey: bool) -> tuple[np.ndarray | None, np.ndarray]:
        target = _read(pair.target, grey)
        if pair.input is None:
            sigma, seed = self.protocol.sigma, self.protocol.seed
            return None if sigma is None else target + noise(target.shape, sigma, seed), target
        damaged = _read(pair.input, grey)
        inner = target[SOTS_FRAME:-SOTS_FRAME, SOTS_FRAME:-SOTS_FRAME]
        if self.task == "dehaze" and inner.shape[:2] == damaged.shape[:2]:
            report.notes.add(f"targets lost a frame of {SOTS_FRAME} pixels, as SOTS indoor's must")
            target = inner
        if damaged.shape[:2] != target.shape[:2]:
            raise ImageError(
                f"{pair.input} is {_size(damaged)}, but {pair.target} is {_size(target)}."
            )
        return damaged, target

    def _compare(self, image: np.ndarray | None, target: np.ndarray) -> tuple[Any, Any]:
        if image is None:
            return None, None
        if image.shape[:2] != target.shape[:2]:
            raise ImageError(f"the result is {_size(image)}, but its target is {_size(target)}")
        edge = slice(self.protocol.border, -self.protocol.border or None)
        both = [np.ascontiguousarray(x[edge, edge]) for x in np.broadcast_arrays(image, target)]
        if self.protocol.channel == "y":
            both = [metrics.luma(x, rounded=self.protocol.rounded) for x in both]
        ssim = metrics.ssim(both[0], both[1], self.protocol.ssim)
        return metrics.psnr(both[0], both[1]), ssim


def _read(path: Path, grey: bool = False) -> np.ndarray:
    pixels = images.read_named(path).colour
    if grey and pixels.shape[2] == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ImageError(f"{path}: has values that are not numbers")
    return convert_depth(pixels, np.float32)


def _size(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]}x{pixels.shape[0]}"


def _square(pixels: np.ndarray) -> tuple[np.ndarray, tuple[slice, ...]]:
    """The picture in the centre of a black square, as Uformer's authors test, and where it lies."""
    side = math.ceil(max(pixels.shape[:2]) / SQUARE_MULTIPLE) * SQUARE_MULTIPLE
    inner = tuple(slice((side - n) // 2, (side - n) // 2 + n) for n in pixels.shape[:2])
    square = np.zeros((side, side, pixels.shape[2]), pixels.dtype)
    square[inner] = pixels
    return square, inner
