"""`restore bench`"""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from restore_cli import settings, tasks
from restore_cli.cli import options
from restore_cli.cli.display import Display, emit_json, plain, say, table
from restore_cli.errors import UsageError
from restore_cli.evaluation import protocols
from restore_cli.masks import classes as class_lists
from restore_cli.system import atomic

if TYPE_CHECKING:
    from restore_cli.evaluation.bench import Benchmark, Report


class Command(TyperCommand):
    """Refuses an option given twice, of which the parser would keep the last. Notes the command
    less its data set, for a failed pairing to complete."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        words = ["restore", "bench", str(values.get("task"))]
        for option, count in Counter(order).items():
            if not isinstance(option, TyperOption) or ctx.resilient_parsing:
                continue
            if count > 1 and not option.multiple and (option.secondary_opts or not option.is_flag):
                name = "/".join(option.opts + option.secondary_opts)
                raise UsageError(f"{name} takes one value, but is given {count} times.")
            value = values[str(option.name)]
            if option.is_flag:
                words.append((option.opts if value else option.secondary_opts)[0])
            elif option.name not in ("input", "target"):
                for each in value if option.multiple else [value]:
                    words += [option.opts[0], each]
        ctx.meta["command"] = shlex.join(words)
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class Data:
    dataset: Annotated[
        list[Path] | None,
        Argument(metavar="DATASET...", help="Folders of pairs, of clean pictures, or with masks."),
    ] = None
    input: Annotated[
        Path | None, Option(metavar="DIR", help="The damaged pictures; also a pattern or .mat.")
    ] = None
    target: Annotated[Path | None, Option(metavar="DIR", help="The clean ones, or masks.")] = None
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The masks' classes. Default: classes.txt.")
    ] = None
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
        list[str] | None,
        Option(metavar="X,...", help="Add Gaussian noise to clean pictures; may be repeated."),
    ] = None
    seed: Annotated[
        int | None, Option(min=0, max=2**32 - 1, metavar="N", help="Of that noise. Default: 0.")
    ] = None
    channel: Annotated[protocols.Channel | None, Option(help="What is scored.")] = None
    border: Annotated[
        int | None, Option(min=0, metavar="N", help="Pixels left out on each side.")
    ] = None
    align: Annotated[
        bool | None,
        Option("--align", help=f"Score at the best shift, up to {protocols.REACH} pixels."),
    ] = None
    round: Annotated[
        bool | None, Option("--round/--no-round", help="Round results to 8 bits first.")
    ] = None
    ssim: Annotated[protocols.Ssim | None, Option(help="SSIM's window.")] = None
    padding: Annotated[
        protocols.Padding | None, Option(help="square: centred on black, as Uformer's paper.")
    ] = None

    def overrides(self) -> list[dict[str, Any]]:
        """Of a protocol's fields, for each sigma."""
        fields = asdict(self) | {"align": self.align and protocols.REACH}
        fields["rounded"] = fields.pop("round")
        sigmas = [_sigma(word) for text in self.sigma or () for word in text.split(",")]
        return [fields | {"sigma": sigma} for sigma in dict.fromkeys(sigmas) or [None]]


@dataclass(frozen=True)
class Outputs:
    csv: Annotated[str | None, Option(metavar="FILE", help="Write each picture's scores.")] = None
    html: Annotated[str | None, Option(metavar="FILE", help="Write a web page.")] = None
    markdown: Annotated[
        str | None, Option(metavar="FILE", help="Write the table as Markdown; - for stdout.")
    ] = None
    latex: Annotated[str | None, Option(metavar="FILE", help="Write it as LaTeX.")] = None


@options.grouped
def bench(
    *,
    context: typer.Context,
    task: options.TaskName,
    model: Annotated[list[str] | None, options.model_option("A model; may be repeated.")] = None,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A checkpoint on disk; may be repeated.")
    ] = None,
    data: Data,
    scoring: Scoring,
    views: options.Views,
    outputs: Outputs,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing reports.")] = False,
    min_psnr: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if a mean PSNR is lower.")
    ] = None,
    min_miou: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if an mIoU is lower.")
    ] = None,
    running: options.Running,
) -> None:
    """Measure PSNR and SSIM, or mIoU, on data sets.

    \b
    Examples:
      restore bench derain Rain100L -m lite -m restormer --html report.html
      restore bench denoise CBSD68 Kodak24 --sigma 15,25,50 --latex table.tex
      restore bench deblur GoPro/test --restored other_tool/
      restore bench segment CamVid/test -m lite-street
    """
    from restore_cli.evaluation import reports
    from restore_cli.evaluation.bench import warm_up
    from restore_cli.weights import catalog

    row = tasks.find(task)
    for_pictures = asdict(scoring) | {"min_psnr": min_psnr}
    for_masks = {name: on or None for name, on in asdict(views).items()}
    for_masks |= {"min_miou": min_miou, "classes": data.classes}
    for name, value in (for_pictures if row.labels else for_masks).items():
        if value is not None:
            raise UsageError(f"--{name.replace('_', '-')} is not for {task}.")
    names = model or ([] if weights or data.restored else [row.default])
    models: dict[str, dict[str, Any]] = {}
    for entry in (catalog.find(task, name) for name in names):
        models[entry.name] = {"model": entry.name}
    for path in weights or ():
        is_unique = sum(other.name == path.name for other in set(weights or ())) == 1
        models[path.name if is_unique and path.name not in models else str(path.absolute())] = {
            "weights": path
        }
    benchmarks = _benchmarks(task, data, scoring, views, context.meta["command"], bool(models))
    restored = {str(source): _locate(source, benchmarks) for source in data.restored or ()}

    files = {kind: path or "." for kind, path in asdict(outputs).items() if path is not None}
    if running.json and atomic.STREAM in files.values():
        raise UsageError("--json needs stdout for itself; name a file in place of '-'.")
    pictures = [file for benchmark in benchmarks for file in benchmark.dataset.files]
    results = [path for found in restored.values() for paths in found for path in paths]
    pictures += [*results, *{path.parent for path in results if path.parent.is_file()}]
    read = [*pictures, *(path.with_suffix(".json") for path in results), *(weights or ())]
    read += [*(entry.path for entry in catalog.entries()), *filter(None, [settings.user_catalog()])]
    gate = atomic.Gate(read if files else (), overwrite=overwrite)
    gate.check(*files.values())

    examples = 0 if outputs.html is None else 2 if len(benchmarks) == 1 else 1
    done: list[Report] = []
    with Display(quiet=running.quiet or running.json) as display:

        def run(benchmark: "Benchmark", name: str, source: Any) -> None:
            label, total = f"Scoring {name} on {benchmark}", len(benchmark.dataset.pairs)

            def on_progress(count: int) -> None:
                display.progress(label, count / total, f"{count} of {total}")

            done.append(benchmark.run(name, source, on_progress, examples=examples))

        common = {**running.for_loading(), **views.for_loading(), "device": running.device}
        for name, choice in models.items():
            from restore_cli import api

            loaded = api.load(
                task, **choice, **common, prefer_whole=True, adapt=False, listener=display
            )
            gate.protect([loaded.path])
            warm_up(loaded)
            for benchmark in benchmarks:
                run(benchmark, name, loaded)
            del loaded  # its memory must not count towards the next model's peak
        for name, found in restored.items():
            for benchmark, paths in zip(benchmarks, found, strict=True):
                run(benchmark, name, paths)

    if running.json:
        for report in done:
            emit_json(report.as_json())
    elif atomic.STREAM not in files.values():
        _show(done)
    for kind, name in files.items():
        gate.write_text(name, reports.WRITERS[kind](done), pictures if kind == "html" else ())
    key, unit, least = ("miou", "mIoU", min_miou) if row.labels else ("psnr", "dB", min_psnr)
    low = [report for report in done if least is not None and not report.mean[key] >= least]
    for report in low:
        figure = f"{report.mean[key]:.3f} {unit}"
        say(f"{report.model} on {report.benchmark}: {figure} is below --min-{key} {least:g}.")
    raise typer.Exit(int(bool(low)))


def _benchmarks(
    task: str, data: Data, scoring: Scoring, views: options.Views, command: str, has_model: bool
) -> "list[Benchmark]":
    from restore_cli.data import datasets
    from restore_cli.evaluation.bench import Benchmark

    masks = tasks.find(task).labels
    found = [
        datasets.find(
            folder, data.input, data.target, masks=masks, classes=data.classes, command=command
        )
        for folder in dict.fromkeys(data.dataset or ()) or [None]
    ]
    if len({dataset.pairs[0] for dataset in found}) < len(found):
        raise UsageError("With several data sets, --input and --target must lie inside each.")
    benchmarks = []
    for name, dataset in zip(datasets.short_names(found), found, strict=True):
        if masks:
            numbering = protocols.for_masks(dataset, data.protocol, **views.for_loading())
            benchmarks.append(Benchmark(task, name, dataset, numbering))
            continue
        if dataset.pairs[0].input and scoring.sigma:
            raise UsageError(
                f"--sigma is for clean pictures, but {dataset.folder} holds pairs. "
                "Name the clean ones alone with --target."
            )
        if not (dataset.pairs[0].input or scoring.sigma) and has_model:
            raise UsageError(
                f"Found no pairs in {dataset.folder}. Name their folders with --input and "
                "--target, or add noise to clean pictures with --sigma 25."
            )
        for overrides in scoring.overrides():
            protocol = protocols.choose(task, data.protocol, **overrides)
            benchmarks.append(Benchmark(task, name, dataset, protocol))
    return benchmarks


def _locate(source: Path, benchmarks: Sequence["Benchmark"]) -> list[list[Path]]:
    """Another tool's results for each benchmark, which must not be the same files."""
    from restore_cli.data import pairing

    found = {}
    for benchmark in benchmarks:
        sigma = f"{benchmark.sigma or 0:g}"
        path = str(source).replace("{dataset}", benchmark.name).replace("{sigma}", sigma)
        if path in found:
            raise UsageError(
                "--restored needs a folder for each data set and sigma, "
                f"as in '{source / '{dataset}' / '{sigma}'}'."
            )
        found[path] = benchmark.dataset.pairs
    return [pairing.locate(Path(path), pairs) for path, pairs in found.items()]


def _sigma(text: str) -> float:
    try:
        if 0 <= float(text) <= 255:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"--sigma takes numbers from 0 to 255, not '{text}'.")


def _show(reports: Sequence["Report"]) -> None:
    from restore_cli.evaluation import tables

    if len(tables.by_benchmark(reports)) == 1:
        grids = tables.details(reports)
    else:  # turned, since a terminal has more lines than columns
        grids = [[list(line) for line in zip(*tables.Comparison(reports).table(), strict=True)]]
    for header, *rows in grids:
        table(header, rows)
        print()
    for line in tables.remarks(reports):
        print(plain(line))
