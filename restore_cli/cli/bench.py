"""`restore bench`"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from restore_cli import tasks
from restore_cli.cli import bench_tables, options
from restore_cli.cli.display import Display, emit_json, say
from restore_cli.errors import UsageError, suggest
from restore_cli.evaluation import protocols
from restore_cli.masks import classes as class_lists
from restore_cli.system import atomic

if TYPE_CHECKING:
    from restore_cli.evaluation.bench import Case, Report
    from restore_cli.evaluation.bench_masks import MaskReport

Loader = Callable[[], Any]


@dataclass(frozen=True)
class Data:
    dataset: Annotated[
        Path | None,
        Argument(metavar="DATASET", help="A folder of pairs, of clean pictures, or with masks."),
    ] = None
    input: Annotated[Path | None, Option(metavar="DIR", help="The damaged pictures.")] = None
    target: Annotated[Path | None, Option(metavar="DIR", help="The clean ones, or masks.")] = None
    restored: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Another tool's outputs; may be repeated.")
    ] = None
    protocol: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"{', '.join(protocols.PROTOCOLS)}; "
            f"for segment {', '.join(class_lists.PUBLISHED)}.",
        ),
    ] = None


@dataclass(frozen=True)
class Scoring:
    sigma: Annotated[
        float | None,
        Option(min=0, max=255, metavar="X", help="Add Gaussian noise to clean pictures."),
    ] = None
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Of that noise.")] = 0
    channel: Annotated[protocols.Channel | None, Option(help="What is scored.")] = None
    border: Annotated[
        int | None, Option(min=0, metavar="N", help="Pixels left out on each side.")
    ] = None
    rounded: Annotated[
        bool | None, Option("--round/--no-round", help="Round results to 8 bits first.")
    ] = None
    ssim: Annotated[protocols.Ssim | None, Option(help="SSIM's window.")] = None
    padding: Annotated[
        protocols.Padding | None, Option(help="square: centred on black, as Uformer's paper.")
    ] = None


@options.grouped
def bench(
    *,
    task: options.TaskName,
    model: Annotated[list[str] | None, options.model_option("A model; may be repeated.")] = None,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A checkpoint on disk; may be repeated.")
    ] = None,
    data: Data,
    scoring: Scoring,
    views: options.Views,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write each picture's scores.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a web page.")] = None,
    min_psnr: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if a mean PSNR is lower.")
    ] = None,
    min_miou: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if an mIoU is lower.")
    ] = None,
    running: options.Running,
) -> None:
    """Measure PSNR and SSIM, or mIoU, on a data set.

    \b
    Examples:
      restore bench derain Rain100L -m lite -m restormer --html report.html
      restore bench denoise CBSD68 --sigma 25
      restore bench deblur GoPro/test --restored other_tool/
      restore bench segment CamVid/test -m lite
    """
    from restore_cli.evaluation import reports
    from restore_cli.weights import catalog

    row = tasks.find(task)
    for_pictures = asdict(scoring) | {
        "seed": scoring.seed or None,
        "html": html,
        "min_psnr": min_psnr,
    }
    for_masks = {name: on or None for name, on in asdict(views).items()} | {"min_miou": min_miou}
    for name, value in (for_pictures if row.labels else for_masks).items():
        if value is not None:
            flag = "round" if name == "rounded" else name.replace("_", "-")
            raise UsageError(f"--{flag} is not for {task}.")
    names = model or ([] if weights or data.restored else [row.default])
    wanted: list[dict[str, Any]] = [{"model": catalog.find(task, name).name} for name in names]
    wanted += [{"weights": path} for path in weights or ()]
    common = {**running.for_loading(), **views.for_loading(), "device": running.device}
    for path in filter(None, (csv, html)):
        if obstacle := "it is a folder" if path.is_dir() else atomic.obstacle(path):
            raise UsageError(f"Cannot write {path}: {obstacle}.")

    with Display(quiet=running.quiet or running.json) as display:

        def load(choice: dict[str, Any]) -> Any:
            from restore_cli import api

            return api.load(task, **choice, **common, prefer_whole=True, listener=display)

        loaders = [partial(load, choice) for choice in wanted]
        results: Any = (
            _score_masks(data, loaders, display)
            if row.labels
            else _score_pictures(task, data, scoring, loaders, display, html)
        )
    if csv:
        atomic.write_text(csv, reports.as_csv(results))
    if running.json:
        for report in results:
            emit_json(report.as_json())
    else:
        (bench_tables.show_masks if row.labels else bench_tables.show_pictures)(results)
    key, unit, least = ("miou", "mIoU", min_miou) if row.labels else ("psnr", "dB", min_psnr)
    low = [report for report in results if least is not None and not report.mean[key] >= least]
    for report in low:
        say(f"{report.model}: {report.mean[key]:.3f} {unit} is below --min-{key} {least:g}.")
    raise typer.Exit(int(bool(low)))


def _score_pictures(
    task: str,
    data: Data,
    scoring: Scoring,
    loaders: Sequence[Loader],
    display: Display,
    html: Path | None,
) -> "list[Report]":
    from restore_cli.evaluation import reports
    from restore_cli.evaluation.bench import Bench, published_score

    rules = protocols.choose(task, data.protocol, **asdict(scoring))
    folder, pairs = _find_pairs(
        data.dataset, data.input, data.target, scoring.sigma, needs_inputs=bool(loaders)
    )
    from restore_cli.data import pairing

    outputs = {path: pairing.locate(path, pairs) for path in data.restored or ()}
    job, results, galleries = Bench(task, pairs, rules), [], []

    def watcher(name: str) -> "Callable[[Case], None]":
        galleries.append(gallery := reports.Gallery())
        count = _counter(display, name, len(pairs))

        def on_case(case: "Case") -> None:
            count()
            if html:
                gallery.add(case)

        return on_case

    for load in loaders:
        restorer = load()
        results.append(job.score_model(restorer, watcher(restorer.name)))
        if restorer.entry:
            results[-1].published = published_score(restorer.entry.scores, folder, scoring.sigma)
        del restorer  # its memory must not count towards the next model's peak
    results += [job.score_files(str(p), files, watcher(str(p))) for p, files in outputs.items()]
    if html:
        atomic.write_text(html, reports.as_html(folder.resolve().name, results, galleries))
    return results


def _score_masks(data: Data, loaders: Sequence[Loader], display: Display) -> "list[MaskReport]":
    from restore_cli.data import datasets
    from restore_cli.evaluation.bench import published_score
    from restore_cli.evaluation.bench_masks import MaskBench

    if (name := data.protocol) and name not in class_lists.PUBLISHED:
        raise UsageError(f"There is no protocol '{name}'. {suggest(name, class_lists.PUBLISHED)}")
    found = datasets.find(data.dataset, data.input, data.target, masks=True)
    job, results = MaskBench(found, class_lists.published(name) if name else None), []
    counter = partial(_counter, display, total=len(found.pairs))
    for load in loaders:
        segmenter = load()
        results.append(job.score_model(segmenter, counter(segmenter.name)))
        if segmenter.entry:
            results[-1].published = published_score(segmenter.entry.scores, found.folder, None)
        del segmenter
    return results + [job.score_files(path, counter(str(path))) for path in data.restored or ()]


def _find_pairs(
    dataset: Path | None,
    inputs: Path | None,
    targets: Path | None,
    sigma: float | None,
    *,
    needs_inputs: bool,
) -> tuple[Path, Any]:
    from restore_cli.data import datasets

    found = datasets.find(dataset, inputs, targets)
    folder, pairs = found.folder, found.pairs
    if pairs[0].input and sigma is not None:
        raise UsageError(f"--sigma is for clean pictures, but {folder} holds pairs.")
    if not pairs[0].input and sigma is None and needs_inputs:
        raise UsageError(
            f"Found no pairs in {folder}. Name their folders with --input and --target, "
            "or add noise to clean pictures with --sigma 25."
        )
    return folder, pairs


def _counter(display: Display, name: str, total: int) -> Callable[[], None]:
    """A function to call after each picture."""
    steps = iter(range(total + 1))

    def count() -> None:
        done = next(steps)
        display.progress(f"Scoring {name}", done / total, f"{done} of {total}")

    count()
    return count
