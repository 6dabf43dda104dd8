"""Scores a segmenter, or another tool's masks, against a data set's annotations."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from restore_cli import images
from restore_cli.data import annotations, pairing
from restore_cli.data.datasets import Dataset
from restore_cli.data.pairing import Pair
from restore_cli.errors import ImageError, UsageError, reason
from restore_cli.evaluation import metrics
from restore_cli.masks import classes as class_lists
from restore_cli.masks.classes import IGNORED, Classes
from restore_cli.system import machine
from restore_cli.weights.catalog import Score

if TYPE_CHECKING:
    from restore_cli.api import Segmenter


@dataclass(frozen=True)
class MaskRow:
    name: str
    miou: float
    pixel_accuracy: float
    seconds: float | None


@dataclass
class MaskReport:
    """The means are over all pixels of the set, as papers give them, not over the pictures."""

    model: str
    protocol: dict[str, Any]
    weights_sha256: str | None = None
    device: str | None = None
    precision: str | None = None
    published: Score | None = None
    peak_memory_mb: int | None = None
    mean: dict[str, float] = field(default_factory=dict)
    class_iou: dict[str, float | None] = field(default_factory=dict)
    rows: list[MaskRow] = field(default_factory=list)

    @property
    def seconds_per_picture(self) -> float | None:
        return sum(row.seconds or 0 for row in self.rows) / len(self.rows) or None

    def as_json(self) -> dict[str, Any]:
        record = {"task": "segment", **asdict(self)}
        record["images"] = record.pop("rows")
        return record


class MaskBench:
    """The classes are those of the set's `classes.txt`, else `assumed`, else the model's."""

    def __init__(self, data: Dataset, assumed: Classes | None) -> None:
        self.data, self.classes = data, data.classes or assumed
        self.ignored = data.ignored if data.classes else {0}  # unless 0 is a class

    def score_model(self, segmenter: "Segmenter", on_picture: Callable[[], None]) -> MaskReport:
        classes = self.classes or segmenter.classes
        names = [entry.name for entry in segmenter.classes]
        if unknown := {class_lists.key(c.name) for c in classes} - set(map(class_lists.key, names)):
            raise UsageError(
                f"{segmenter.name} cannot be scored on {self.data.folder}: "
                f"it lacks {len(unknown)} of the set's classes, such as '{min(unknown)}'."
            )
        table = _translation(dict(enumerate(names)), classes)
        protocol = {"scales": sorted(set(segmenter.options.scales)), "flip": segmenter.options.flip}
        report = MaskReport(segmenter.name, protocol, segmenter.weights_sha256)
        report.device, report.precision = segmenter.device, segmenter.precision

        def predict(pair: Pair) -> tuple[np.ndarray, float]:
            assert pair.input
            picture, started = images.read_named(pair.input), time.perf_counter()
            return table[segmenter(picture).labels], time.perf_counter() - started

        with machine.PeakMemory() as peak:
            self._score(report, classes, predict, on_picture)
        report.peak_memory_mb = round(peak.bytes / 1e6)
        return report

    def score_files(self, folder: Path, on_picture: Callable[[], None]) -> MaskReport:
        classes, files = (
            self.classes or class_lists.published("ade20k"),
            dict(
                zip(
                    (p.name for p in self.data.pairs),
                    pairing.locate(folder, self.data.pairs),
                    strict=True,
                )
            ),
        )
        if missing := [pair.name for pair in self.data.pairs if pair.name not in files]:
            raise UsageError(f"{folder} has no mask named like {missing[0]}.")

        def predict(pair: Pair) -> tuple[np.ndarray, None]:
            return self._read_prediction(files[pair.name], pair.target, classes), None

        self._score(report := MaskReport(str(folder), {}), classes, predict, on_picture)
        return report

    def _read_prediction(self, path: Path, truth: Path, classes: Classes) -> np.ndarray:
        """By its legend; else as indices from 0 if only it has a palette; else like the truth."""
        mask, legend = images.read_mask(path), path.with_suffix(".json")
        if legend.exists():
            try:
                names = {c["index"]: c["name"] for c in json.loads(legend.read_bytes())["classes"]}
            except (ValueError, KeyError, TypeError) as error:
                raise ImageError(f"{legend}: is not a legend ({reason(error)})") from error
            return _translation(names, classes)[mask.values]
        if mask.has_palette and not images.read_mask(truth).has_palette:
            return mask.values
        return annotations.read(path, classes, self.ignored)

    def _score(
        self,
        report: MaskReport,
        classes: Classes,
        predict: Callable[[Pair], tuple[np.ndarray, float | None]],
        on_picture: Callable[[], None],
    ) -> None:
        total = np.zeros((len(classes), len(classes) + 1), np.int64)
        for pair in self.data.pairs:
            truth = annotations.read(pair.target, classes, self.ignored)
            predicted, seconds = predict(pair)
            annotations.check_size(f"The result for {pair.name}", predicted, pair.target, truth)
            total += (counts := metrics.confusion(predicted, truth, count=len(classes)))
            scores = metrics.mean_iou(counts), metrics.pixel_accuracy(counts)
            report.rows.append(MaskRow(pair.name, *scores, seconds))
            on_picture()
        ignored = {*self.ignored, IGNORED} - {entry.value for entry in classes}
        report.protocol |= {"classes": len(classes), "ignored": sorted(ignored)}
        report.mean["miou"] = metrics.mean_iou(total)
        report.mean["pixel_accuracy"] = metrics.pixel_accuracy(total)
        names = (entry.name for entry in classes)
        report.class_iou = dict(zip(names, metrics.class_iou(total), strict=True))


def _translation(names: dict[int, str], classes: Classes) -> np.ndarray:
    """A table from these indices to those of the classes with the same names."""
    known = {class_lists.key(entry.name): index for index, entry in enumerate(classes)}
    return np.array(
        [known.get(class_lists.key(names.get(i, "")), IGNORED) for i in range(256)], np.uint8
    )
