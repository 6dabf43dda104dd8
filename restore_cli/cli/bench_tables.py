"""What `restore bench` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from restore_cli.cli.display import plain, table

if TYPE_CHECKING:
    from restore_cli.evaluation.bench import Report
    from restore_cli.evaluation.bench_masks import MaskReport


def show_pictures(results: Sequence["Report"]) -> None:
    def cells(report: "Report") -> list[object]:
        published = report.published.psnr if report.published else None
        values = [*report.mean.values(), published, report.seconds_per_megapixel]
        return [report.model, *map(_figure, values, (2, 4, 2, 4, 2, 2)), report.peak_memory_mb]

    header = ("Model", "PSNR", "SSIM", "Input PSNR", "Input SSIM", "Published", "s/MP", "Peak MB")
    table(header, map(cells, results))
    print(f"\n{len(results[0].rows)} pictures; protocol {results[0].protocol}")
    for report in results:
        _facts(report, report.remarks)


def show_masks(results: Sequence["MaskReport"]) -> None:
    def cells(report: "MaskReport") -> list[object]:
        published = report.published.miou if report.published else None
        values = [*report.mean.values(), published, report.seconds_per_picture]
        return [report.model, *map(_figure, values), report.peak_memory_mb]

    header = ("Model", "mIoU", "Pixel accuracy", "Published", "s/picture", "Peak MB")
    table(header, map(cells, results))
    print()
    names = dict.fromkeys(n for r in results for n, iou in r.class_iou.items() if iou is not None)
    rows = ([name, *(_figure(r.class_iou.get(name)) for r in results)] for name in names)
    table(("IoU", *(report.model for report in results)), rows)
    print(f"\n{len(results[0].rows)} pictures; values {results[0].protocol['ignored']} are ignored")
    for report in results:
        _facts(report, [])


def _figure(value: float | None, digits: int = 2) -> str | None:
    return None if value is None else f"{value:.{digits}f}"


def _facts(report: "Report | MaskReport", facts: list[str]) -> None:
    if report.weights_sha256:
        facts = [
            f"{report.device}, {report.precision}, weights {report.weights_sha256[:12]}",
            *facts,
        ]
    if report.published:
        facts = [*facts, f"published for the whole of {report.published.dataset}"]
    if facts:
        print(plain(f"{report.model}: {'; '.join(facts)}"))
