"""Benchmark results as files: CSV, one self-contained web page, Markdown and LaTeX."""

import base64
import csv
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from restore_cli import __version__, images
from restore_cli.evaluation import tables
from restore_cli.evaluation.bench import Report
from restore_cli.weights import catalog

CONTEXT = ("protocol", "weights_sha256", "device", "precision", "dataset", "sigma")


def as_csv(reports: Sequence[Report]) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["model", *reports[0].images[0], *CONTEXT])
    for report in reports:
        record = report.as_json() | {"protocol": str(report.benchmark.protocol)}
        for row in report.images:
            table.writerow(map(_cell, [report.model, *row.values(), *map(record.get, CONTEXT)]))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run a name like `=cmd|...` as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 6) if isinstance(value, float) else value


def _comparison(reports: Sequence[Report]) -> tables.Comparison:
    task = reports[0].benchmark.task
    return tables.Comparison(reports, [entry for entry in catalog.entries() if entry.task == task])


def as_html(reports: Sequence[Report]) -> str:
    import jinja2
    from markupsafe import escape

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    environment.filters |= {"data_uri": _data_uri, "number": tables.number}
    return environment.get_template("report.html").render(
        task=reports[0].benchmark.task,
        comparison=_comparison(reports).table(escape, "<b>{}</b>"),
        sections=tables.by_benchmark(reports),
        tables=tables,
        plot_of=_plot,
        version=__version__,
    )


WRITERS: dict[str, Callable[[Sequence[Report]], str]] = {
    "csv": as_csv,
    "html": as_html,
    "markdown": lambda reports: _comparison(reports).as_markdown(),
    "latex": lambda reports: _comparison(reports).as_latex(),
}


def _data_uri(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    images.encode(images.Picture(pixels), file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot(reports: Sequence[Report]) -> dict[str, Any] | None:
    """Points and ticks as shares of each axis; time is logarithmic."""
    timed = [(r, math.log10(time)) for r in reports if (time := r.seconds_per_megapixel)]
    if not timed:
        return None
    measure = reports[0].benchmark.protocol.measures[0]
    start = timed[0][0].mean.get("input_psnr")
    scores = [*filter(None, [start]), *(report.mean[measure] for report, _ in timed)]
    step = math.ceil((max(scores) - min(scores) + 1) / 6)
    low, high = (math.floor(edge / step) * step for edge in (min(scores), max(scores) + step))
    left, right = math.floor(min(t for _, t in timed)), math.floor(max(t for _, t in timed)) + 1

    def across(time: float) -> float:
        return (time - left) / (right - left)

    def up(value: float) -> float:
        return (value - low) / (high - low)

    return {
        "points": [
            (report.model, across(time), up(report.mean[measure])) for report, time in timed
        ],
        "input": up(start) if start else None,
        "times": [(f"{10.0**power:g}", across(power)) for power in range(left, right + 1)],
        "scores": [(value, up(value)) for value in range(low, high + 1, step)],
    }
