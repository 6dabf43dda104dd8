"""Scores a model, or another tool's outputs, on a data set of pictures or of masks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from restore_cli.data.datasets import Dataset
from restore_cli.errors import ImageError
from restore_cli.evaluation.protocols import MaskProtocol, Protocol
from restore_cli.evaluation.scoring import MaskScorer, PictureScorer, Scores
from restore_cli.system import machine
from restore_cli.weights.catalog import Score

if TYPE_CHECKING:
    from restore_cli.api import Model


class Example(NamedTuple):
    """Two small uint8 pictures to compare, and their row of `Report.images`."""

    merit: float
    scores: Scores
    left: np.ndarray | None
    right: np.ndarray


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A data set under one protocol: a column of a paper's table."""

    task: str
    name: str
    dataset: Dataset
    protocol: Protocol | MaskProtocol

    @property
    def sigma(self) -> float | None:
        return self.protocol.sigma if isinstance(self.protocol, Protocol) else None

    def __str__(self) -> str:
        return self.name if self.sigma is None else f"{self.name}, sigma {self.sigma:g}"

    def published(self, scores: Sequence[Score]) -> Score | None:
        known = (s for s in scores if s.sigma == self.sigma and self.dataset.is_named(s.dataset))
        return next(known, None)

    def run(
        self,
        name: str,
        source: "Model | list[Path]",
        on_progress: Callable[[int], None] = lambda _: None,
        *,
        examples: int = 0,
    ) -> "Report":
        """`source` is a model, or each pair's result. `examples` counts the best, and worst."""
        report, model = Report(self, name), None if isinstance(source, list) else source
        scorer = (
            PictureScorer(self.task, self.protocol, model)
            if isinstance(self.protocol, Protocol)
            else MaskScorer(self.dataset, self.protocol, model)
        )
        with machine.PeakMemory() as peak:
            for index, pair in enumerate(self.dataset.pairs):
                on_progress(index)
                given, target = scorer.load(pair)
                try:
                    if isinstance(source, list):
                        output, tiles, seconds = scorer.read(source[index], pair), None, None
                    else:
                        started = time.perf_counter()
                        output, tiles = scorer.predict(given)
                        seconds = time.perf_counter() - started
                    row = {"name": pair.name, **scorer.score(given, output, target)}
                except ImageError as error:
                    raise ImageError(f"{pair.name}: {error}") from error
                megapixels = target.shape[0] * target.shape[1] / 1e6
                row |= {"seconds": seconds, "megapixels": megapixels, "tiles": tiles}
                report.images.append(row)
                if examples:
                    views = scorer.preview(pair, given, output, target)
                    report.examples.append(Example(scorer.merit(row), row, *views))
                    report.examples.sort(key=lambda example: -example.merit)
                    del report.examples[examples:-examples]
        report.mean, report.class_iou = scorer.summary(report.images)
        report.notes = [*self.dataset.notes, *sorted(scorer.notes)]
        if tiled := sum((row["tiles"] or 1) > 1 for row in report.images):
            report.notes.append(f"{tiled} of {len(report.images)} pictures were tiled")
        if not model:
            return report
        return replace(
            report,
            weights_sha256=model.weights_sha256,
            device=model.device,
            precision=model.precision,
            published=self.published(model.entry.scores) if model.entry else None,
            peak_memory_mb=round(peak.bytes / 1e6),
        )


def warm_up(model: Any) -> None:
    """So that start-up is not the first picture's time. A segmenter would enlarge the sample."""
    if not model.engine.network.classes:
        model(np.zeros((64, 64, 3), np.uint8))


@dataclass
class Report:
    benchmark: Benchmark
    model: str
    weights_sha256: str | None = None
    device: str | None = None
    precision: str | None = None
    published: Score | None = None
    peak_memory_mb: int | None = None
    notes: list[str] = field(default_factory=list)
    images: list[Scores] = field(default_factory=list)
    mean: Scores = field(default_factory=dict)
    class_iou: Scores | None = None
    examples: list[Example] = field(default_factory=list)

    @property
    def seconds_per_megapixel(self) -> float | None:
        seconds = sum(row["seconds"] or 0 for row in self.images)
        return seconds / sum(row["megapixels"] for row in self.images) or None

    def as_json(self) -> dict[str, Any]:
        record = vars(self) | {"seconds_per_megapixel": self.seconds_per_megapixel}
        del record["benchmark"], record["examples"]
        return {
            "task": self.benchmark.task,
            "dataset": self.benchmark.name,
            "sigma": self.benchmark.sigma,
            "protocol": self.benchmark.protocol.as_json(),
            **record,
            "published": self.published and msgspec.structs.asdict(self.published),
        }
