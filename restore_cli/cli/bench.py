"""`restore bench`"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from restore_cli import atomic, datasets, protocols, tasks
from restore_cli.cli import options
from restore_cli.cli.display import Display, emit_json, plain, say, table
from restore_cli.errors import UsageError

if TYPE_CHECKING:
    from restore_cli.jobs.bench import Case, Report
    from restore_cli.jobs.reports import Gallery


def bench(
    task: options.TaskName,
    dataset: Annotated[
        Path | None, Argument(metavar="DATASET", help="A folder of pairs, or of clean pictures.")
    ] = None,
    model: Annotated[list[str] | None, options.model_option("A model; may be repeated.")] = None,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A checkpoint on disk; may be repeated.")
    ] = None,
    restored: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Another tool's outputs; may be repeated.")
    ] = None,
    input: Annotated[Path | None, Option(metavar="DIR", help="The damaged pictures.")] = None,
    target: Annotated[Path | None, Option(metavar="DIR", help="The clean pictures.")] = None,
    sigma: Annotated[
        float | None,
        Option(min=0, max=255, metavar="X", help="Add Gaussian noise to clean pictures."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Of that noise.")] = 0,
    protocol: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{', '.join(protocols.PROTOCOLS)}. Default: the task's."),
    ] = None,
    channel: Annotated[protocols.Channel | None, Option(help="What is scored.")] = None,
    border: Annotated[
        int | None, Option(min=0, metavar="N", help="Pixels left out on each side.")
    ] = None,
    rounded: Annotated[
        bool | None, Option("--round/--no-round", help="Round results to 8 bits first.")
    ] = None,
    ssim: Annotated[protocols.Ssim | None, Option(help="SSIM's window.")] = None,
    padding: Annotated[
        protocols.Padding | None, Option(help="square: centred on black, as Uformer's paper.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write each picture's scores.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a web page.")] = None,
    min_psnr: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if a mean PSNR is lower.")
    ] = None,
    tile: options.Tile = None,
    overlap: options.Overlap = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    offline: options.Offline = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure PSNR and SSIM on a data set.

    \b
    Examples:
      restore bench derain Rain100L -m lite -m restormer --html report.html
      restore bench denoise CBSD68 --sigma 25
      restore bench deblur GoPro/test --restored other_tool/
    """
    from restore_cli import catalog
    from restore_cli.jobs import reports
    from restore_cli.jobs.bench import Bench, published_score

    row = tasks.find(task)
    rules = protocols.choose(
        task,
        protocol,
        channel=channel,
        border=border,
        rounded=rounded,
        ssim=ssim,
        padding=padding,
        sigma=sigma,
        seed=seed,
    )
    names = model or ([] if weights or restored else [row.default])
    wanted: list[dict[str, Any]] = [{"model": catalog.find(task, name).name} for name in names]
    wanted += [{"weights": path} for path in weights or ()]
    folder, pairs = _find_pairs(dataset, input, target, sigma, needs_inputs=bool(wanted))
    suffixes = [other.suffix for other in tasks.TASKS.values()]
    outputs = {path: datasets.locate(path, pairs, suffixes) for path in restored or ()}
    for path in filter(None, (csv, html)):
        if obstacle := "it is a folder" if path.is_dir() else atomic.obstacle(path):
            raise UsageError(f"Cannot write {path}: {obstacle}.")

    job, results, galleries = Bench(task, pairs, rules), [], []
    with Display(quiet=quiet or json) as display:

        def watcher(name: str) -> "Callable[[Case], None]":
            galleries.append(reports.Gallery())
            return _watcher(display, name, len(pairs), galleries[-1] if html else None)

        for choice in wanted:
            from restore_cli import api

            restorer = api.load(
                task,
                **choice,
                device=device,
                precision=precision,
                tile=tile,
                overlap=overlap,
                prefer_whole=True,
                offline=offline,
                listener=display,
            )
            results.append(job.score_model(restorer, watcher(restorer.name)))
            if restorer.entry:
                results[-1].published = published_score(restorer.entry.scores, folder, sigma)
            del restorer  # its memory must not count towards the next model's peak
        results += [job.score_files(str(p), files, watcher(str(p))) for p, files in outputs.items()]

    if csv:
        atomic.write_text(csv, reports.as_csv(results))
    if html:
        atomic.write_text(html, reports.as_html(folder.resolve().name, results, galleries))
    _show(results, json=json)
    low = [r for r in results if min_psnr is not None and not r.mean["psnr"] >= min_psnr]
    for report in low:
        say(f"{report.model}: {report.mean['psnr']:.3f} dB is below --min-psnr {min_psnr:g}.")
    raise typer.Exit(int(bool(low)))


def _find_pairs(
    dataset: Path | None,
    inputs: Path | None,
    targets: Path | None,
    sigma: float | None,
    *,
    needs_inputs: bool,
) -> tuple[Path, list[datasets.Pair]]:
    folder = (dataset or Path()) / targets if targets else dataset
    if folder is None or (inputs and not targets):
        raise UsageError("Name the data set's folder, or both --input and --target.")
    if dataset and targets and not folder.exists():  # not inside the data set, then
        dataset, folder = None, targets
    pairs = datasets.pair((dataset or Path()) / inputs, folder) if inputs else datasets.find(folder)
    if pairs[0].input and sigma is not None:
        raise UsageError(f"--sigma is for clean pictures, but {folder} holds pairs.")
    if not pairs[0].input and sigma is None and needs_inputs:
        raise UsageError(
            f"Found no pairs in {folder}. Name their folders with --input and --target, "
            "or add noise to clean pictures with --sigma 25."
        )
    return folder, pairs


def _watcher(
    display: Display, name: str, total: int, gallery: "Gallery | None"
) -> "Callable[[Case], None]":
    counter = iter(range(1, total + 1))
    display.progress(f"Scoring {name}", 0, f"0 of {total}")

    def on_case(case: "Case") -> None:
        done = next(counter)
        display.progress(f"Scoring {name}", done / total, f"{done} of {total}")
        if gallery:
            gallery.add(case)

    return on_case


def _show(results: Sequence["Report"], *, json: bool) -> None:
    if json:
        for report in results:
            emit_json(report.as_json())
        return

    def cells(report: "Report") -> list[object]:
        published = report.published and report.published.psnr
        values = [*report.mean.values(), published, report.seconds_per_megapixel]
        figures = (x and f"{x:.{n}f}" for x, n in zip(values, (2, 4, 2, 4, 2, 2), strict=True))
        return [report.model, *figures, report.peak_memory_mb]

    header = ("Model", "PSNR", "SSIM", "Input PSNR", "Input SSIM", "Published", "s/MP", "Peak MB")
    table(header, map(cells, results))
    print(f"\n{len(results[0].rows)} pictures; protocol {results[0].protocol}")
    for report in results:
        facts = report.remarks
        if report.weights_sha256:
            facts.insert(
                0, f"{report.device}, {report.precision}, weights {report.weights_sha256[:12]}"
            )
        if report.published:
            facts.append(f"published for the whole of {report.published.dataset}")
        if facts:
            print(plain(f"{report.model}: {'; '.join(facts)}"))
