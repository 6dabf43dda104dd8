"""Benchmark results as CSV, and as one self-contained web page."""

import base64
import csv
import io
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restore_cli import __version__, images
from restore_cli.evaluation.bench import Case, Report, Row
from restore_cli.evaluation.bench_masks import MaskReport

SHOWN = 2
SHOWN_SIDE = 480


def as_csv(reports: Sequence[Report | MaskReport]) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    context = ("weights_sha256", "device", "precision")
    table.writerow(
        ["model", *(column.name for column in fields(reports[0].rows[0])), "protocol", *context]
    )
    for report in reports:
        common = [str(report.protocol), *(getattr(report, key) for key in context)]
        for row in report.rows:
            table.writerow(map(_cell, [report.model, *asdict(row).values(), *common]))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run a name like `=cmd|...` as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 6) if isinstance(value, float) else value


class Exhibit(NamedTuple):
    gain: float
    row: Row
    before: np.ndarray | None
    after: np.ndarray


class Gallery:
    """Keeps the centres of the pictures that gained the most and the least."""

    def __init__(self) -> None:
        self.exhibits: list[Exhibit] = []

    def add(self, case: Case) -> None:
        top, left = (max(0, (side - SHOWN_SIDE) // 2) for side in case.output.shape[:2])

        def centre(pixels: np.ndarray) -> np.ndarray:
            return pixels[top : top + SHOWN_SIDE, left : left + SHOWN_SIDE].copy()

        gain = case.row.psnr - (case.row.input_psnr or 0)
        before = None if case.input is None else centre(case.input)
        self.exhibits.append(Exhibit(gain, case.row, before, centre(case.output)))
        self.exhibits.sort(key=lambda exhibit: -exhibit.gain)
        del self.exhibits[SHOWN:-SHOWN]


def as_html(dataset: str, reports: Sequence[Report], galleries: Sequence[Gallery]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    environment.filters["data_uri"] = _data_uri
    environment.filters["number"] = lambda x, digits=2: "-" if x is None else f"{x:.{digits}f}"
    return environment.get_template("report.html").render(
        dataset=dataset,
        results=list(zip(reports, galleries, strict=True)),
        plot=_plot(reports),
        version=__version__,
    )


def _data_uri(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    images.encode(images.Picture(images.convert_depth(pixels, np.uint8)), file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot(reports: Sequence[Report]) -> dict[str, Any] | None:
    """Points and ticks as shares of each axis; time is logarithmic."""
    timed = [(r, math.log10(time)) for r in reports if (time := r.seconds_per_megapixel)]
    if not timed:
        return None
    start = timed[0][0].mean["input_psnr"]
    decibels = [start, *(report.mean["psnr"] for report, _ in timed)]
    step = math.ceil((max(decibels) - min(decibels) + 1) / 6)
    low, high = (math.floor(edge / step) * step for edge in (min(decibels), max(decibels) + step))
    left, right = math.floor(min(t for _, t in timed)), math.floor(max(t for _, t in timed)) + 1

    def across(time: float) -> float:
        return (time - left) / (right - left)

    def up(value: float) -> float:
        return (value - low) / (high - low)

    return {
        "points": [(report.model, across(time), up(report.mean["psnr"])) for report, time in timed],
        "input": up(start),
        "times": [(f"{10.0**power:g}", across(power)) for power in range(left, right + 1)],
        "decibels": [(value, up(value)) for value in range(low, high + 1, step)],
    }
