"""Reports as tables of text, and a paper's table as Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from restore_cli.evaluation.bench import Benchmark, Report
from restore_cli.weights.catalog import Entry, Score

MEASURES = {
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 4),
    "input_psnr": ("Input PSNR", 2),
    "input_ssim": ("Input SSIM", 4),
    "miou": ("mIoU", 2),
    "pixel_accuracy": ("Pixel accuracy", 2),
}
LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}

Table = list[list[str]]
"""The first row is the header."""


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def by_benchmark(reports: Sequence[Report]) -> dict[Benchmark, list[Report]]:
    columns = dict.fromkeys(report.benchmark for report in reports)
    return {column: [r for r in reports if r.benchmark is column] for column in columns}


def details(reports: Sequence[Report]) -> list[Table]:
    """Everything about the reports of one benchmark; for masks, also each class's IoU."""
    measures = reports[0].benchmark.protocol.measures
    table = [["Model", *(MEASURES[name][0] for name in measures), "Published", "s/MP", "Peak MB"]]
    for report in reports:
        means = (number(report.mean[name], MEASURES[name][1]) for name in measures)
        others = getattr(report.published, measures[0], None), report.seconds_per_megapixel
        table.append([report.model, *means, *map(number, others), number(report.peak_memory_mb, 0)])
    ious = [report.class_iou or {} for report in reports]
    names = [name for name in ious[0] if any(iou[name] is not None for iou in ious)]
    rows = [[name, *(number(iou[name]) for iou in ious)] for name in names]
    return [table, [["IoU", *(report.model for report in reports)], *rows]] if rows else [table]


def remarks(reports: Sequence[Report]) -> list[str]:
    """What a reader needs in order to trust or repeat the figures, a line each."""
    lines = []
    for report in reports:
        benchmark = report.benchmark
        count = f"{len(report.images)} pictures" if report.images[1:] else "1 picture"
        lines.append(f"{benchmark.name}: {count}; {benchmark.protocol}")
        if report.weights_sha256:
            weights = report.weights_sha256[:12]
            lines.append(f"{report.model}: {report.device}, {report.precision}, weights {weights}")
        lines += [f"{report.model} on {benchmark.name}: {note}" for note in report.notes]
        if report.published:
            lines.append(f"Published figures are for the whole of {report.published.dataset}")
    return list(dict.fromkeys(lines))


class Row(NamedTuple):
    label: str
    cells: list[list[float | None]]
    """Both measures for each benchmark."""
    competes: bool = False


class Comparison:
    """A paper's table: a row for each model, a column for each benchmark. Published figures, of
    these models and of the `others`, get rows of their own and never count as the best."""

    def __init__(self, reports: Sequence[Report], others: Sequence[Entry] = ()) -> None:
        columns = by_benchmark(reports)
        self.benchmarks = list(columns)
        self.measures = self.benchmarks[0].protocol.measures[:2]
        self.caption = " / ".join(MEASURES[name][0] for name in self.measures)
        inputs = [[c[-1].mean.get(f"input_{m}") for m in self.measures] for c in columns.values()]
        rows = [Row("input", inputs)]
        published: dict[str, list[Score | None]] = {}
        for runs in zip(*columns.values(), strict=True):
            means = [[run.mean[name] for name in self.measures] for run in runs]
            rows.append(Row(runs[0].model, means, competes=True))
            published.setdefault(runs[0].model, [run.published for run in runs])
        for entry in others:
            published.setdefault(entry.name, [b.published(entry.scores) for b in self.benchmarks])
        for model, scores in published.items():
            cells = [[getattr(score, name, None) for name in self.measures] for score in scores]
            rows.append(Row(f"{model} (published)", cells))
        self.rows = [row for row in rows if any(cell[0] is not None for cell in row.cells)]

    def table(self, escape: Callable[[str], str] = str, bold: str = "{}") -> Table:
        def figure(row: Row, column: int, index: int) -> str:
            digits, value = MEASURES[self.measures[index]][1], row.cells[column][index]
            if not row.competes:
                return number(value, min(digits, 3) if row.label != "input" else digits)
            best = max(other.cells[column][index] or 0 for other in self.rows if other.competes)
            text = number(value, digits)
            return bold.format(text) if text == number(best, digits) else text

        table = [[self.caption, *(escape(str(benchmark)) for benchmark in self.benchmarks)]]
        for row in self.rows:
            cells = (f"{figure(row, n, 0)} / {figure(row, n, 1)}" for n in range(len(row.cells)))
            table.append([escape(row.label), *(cell.removesuffix(" / -") for cell in cells)])
        return table

    def as_markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*_~|<>&$\[\]])", r"\\\1", _one_line(text))

        header, *rows = self.table(escape, "**{}**")
        rule = ["---", *["--:"] * len(self.benchmarks)]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def as_latex(self) -> str:
        def escape(text: str) -> str:
            return _one_line(text).translate(str.maketrans(LATEX))

        def block(*rows: Sequence[str]) -> list[str]:
            return [*(" & ".join(row) + r" \\" for row in rows), r"\hline"]

        sets = groupby(benchmark.name for benchmark in self.benchmarks)
        names = [rf"\multicolumn{{{len([*run])}}}{{c}}{{{escape(name)}}}" for name, run in sets]
        sigmas = ["" if b.sigma is None else rf"$\sigma = {b.sigma:g}$" for b in self.benchmarks]
        header = [[self.caption, *names], *([["", *sigmas]] if any(sigmas) else [])]
        lines = [
            rf"\begin{{tabular}}{{l{'c' * len(sigmas)}}}",
            *block(),
            *block(*header),
            *block(*self.table(escape, r"\textbf{{{}}}")[1:]),
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
