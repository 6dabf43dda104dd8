"""What the five commands on files share: the options of a batch, and running it."""

import re
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from restore_cli import formats, tasks
from restore_cli.batch.jobs import Outcome, Settings
from restore_cli.batch.plan import Plan, Request
from restore_cli.batch.selection import Shard
from restore_cli.cli import options
from restore_cli.cli.report import Report
from restore_cli.errors import UsageError, describe
from restore_cli.system import atomic
from restore_cli.system.atomic import STREAM


@dataclass(frozen=True)
class Files:
    inputs: Annotated[
        list[str] | None, Argument(metavar="INPUT...", help="Files, folders, or - for stdin.")
    ] = None
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, a folder, or - for stdout. Default: beside the input, with a suffix.",
        ),
    ] = None
    model: Annotated[str | None, options.model_option("The model to run.")] = None
    weights: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A checkpoint on disk (.pth, .pt, .safetensors) to run instead."
        ),
    ] = None


@dataclass(frozen=True)
class Batching:
    format: Annotated[
        str | None,
        Option(
            metavar="EXT",
            help="jpg, png, tif, webp, avif, heic, jxl, bmp. Default: the input's; a mask is png.",
        ),
    ] = None
    quality: Annotated[
        int | None, Option(min=1, max=100, metavar="N", help="For lossy formats. Default: 95.")
    ] = None
    strip_metadata: Annotated[
        bool, Option("--strip-metadata", help="Keep only the colour profile.")
    ] = False
    files_from: Annotated[
        str | None,
        Option(metavar="FILE", help="More inputs: one a line or NUL-separated; - is stdin."),
    ] = None
    include: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Take only files that match, such as '*.jpg'."),
    ] = None
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave out files and folders that match."),
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs.")] = False
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Pass over inputs whose output exists.")
    ] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and stop.")] = False
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do only part I of N; I counts from 0 or from 1.")
    ] = None
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto or local."),
    ] = None
    max_megapixels: Annotated[float, Option(metavar="N", help="Refuse larger pictures.")] = (
        formats.MAX_MEGAPIXELS
    )


def run(
    settings: Settings,
    files: Files,
    batching: Batching,
    running: options.Running,
    *,
    right: str | None = None,
    side_kinds: tuple[str, ...] = (),
) -> None:
    """`settings` holds what is particular to the command; the shared options are added here."""
    if not files.inputs and not batching.files_from:
        raise UsageError(f"Name a picture or a folder: restore {settings.steps[0].task} photo.jpg")
    given = {"INPUT": files.inputs or (), "-o": [files.output], "-m": [files.model]}
    given |= {"--format": [batching.format], "--files-from": [batching.files_from]}
    if empty := next((name for name, values in given.items() if "" in values), None):
        raise UsageError(f"{empty} is empty. Is a shell variable unset?")
    if not batching.max_megapixels > 0:
        raise UsageError(f"--max-megapixels must be above 0, not {batching.max_megapixels:g}.")
    settings = replace(
        settings,
        loading={**running.for_loading(), **settings.loading},
        format=batching.format,
        quality=batching.quality,
        strip_metadata=batching.strip_metadata,
        max_megapixels=batching.max_megapixels,
        overwrite=batching.overwrite,
        skip_existing=batching.skip_existing,
    )
    if tasks.find(settings.steps[-1].task).labels:
        settings = replace(settings, format=_mask_format(settings, files.output))
        side_kinds = ("legend", *side_kinds)
    request = Request(
        files.inputs or (),
        files_from=batching.files_from,
        output=files.output,
        right=right,
        side_kinds=side_kinds,
        include=batching.include or (),
        exclude=batching.exclude or (),
        shard=_parse_shard(batching.shard),
    )
    plan = Plan(request, settings)
    _check_streams(plan, json=running.json, ray=bool(batching.ray))
    with Report(plan, json=running.json, quiet=running.quiet, dry_run=batching.dry_run) as report:
        outcomes = (job.as_planned() for job in plan.jobs)
        if report.to_do and not batching.dry_run:
            outcomes = _outcomes(plan, running.device, batching.ray, report)
        with closing(outcomes):
            try:
                for outcome in outcomes:
                    report.record(outcome)
            except (UsageError, OSError):  # the latter is stdout's
                raise
            except Exception as error:
                report.abandon(describe(error))
                raise
        raise typer.Exit(report.finish())


def _outcomes(
    plan: Plan, device: str, ray: str | None, report: Report
) -> Generator[Outcome, None, None]:
    """Load the models on each device, and do the jobs."""
    from restore_cli.batch import cluster, local
    from restore_cli.batch.processor import Processor
    from restore_cli.engine import choose_devices

    settings = plan.settings
    if ray and device not in ("auto", "cpu", "cuda"):
        raise UsageError("Ray assigns the devices: with --ray, --device is auto, cpu or cuda.")
    here, *others = ["cpu"] if ray else map(str, choose_devices(device, report))
    # With Ray, loading here first finds a wrong model once, instead of once for each picture.
    trial = replace(settings, loading={**settings.loading, "precision": "fp32", "max_memory": None})
    first = Processor.load(trial if ray else settings, here, report)
    report.models = [model.name for model in first.models]
    settings = replace(settings, steps=first.loaded_steps)
    if ray:
        del first
        yield from cluster.run(ray, settings, device, plan.jobs)
    else:
        processors = [first, *(Processor.load(settings, name, report) for name in others)]
        yield from local.run(processors, plan.jobs, plan.gate, report.tiles)


def _mask_format(settings: Settings, output: str | None) -> str:
    extension = Path(output or "").suffix.lower()
    wanted = settings.format or (extension if extension in formats.WRITABLE else "png")
    kind = formats.format_of(wanted)
    if settings.cutout and not formats.FORMATS[kind].alpha:
        raise UsageError(f"A cut-out needs transparency, which {kind} lacks; use PNG.")
    if not settings.cutout and kind != "PNG":
        raise UsageError(
            "A mask is a PNG file. For a picture, add --overlay, or --only with --cutout."
        )
    return wanted


def _check_streams(plan: Plan, *, json: bool, ray: bool) -> None:
    for job in plan.jobs[:1]:  # a stream has no other job beside it
        if ray and any(map(atomic.is_stream, (job.input, job.output))):
            raise UsageError("--ray works on files, not on stdin, stdout or pipes.")
        if job.input == STREAM and sys.stdin.isatty():
            raise UsageError("stdin is a terminal; pipe a picture in, or name a file.")
        if job.output in (STREAM, "/dev/stdout"):
            if json:
                raise UsageError("stdout cannot carry both the picture and --json.")
            if sys.stdout.isatty():
                raise UsageError("stdout is a terminal; redirect it, or name a file with -o.")


def _parse_shard(text: str | None) -> Shard:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{,8})", "0/1" if text is None else text)
    if not match or int(match[1]) > int(match[2]):
        raise UsageError(f"--shard takes I/N with I at most N, such as 2/8, not '{text}'.")
    return Shard(int(match[1]), int(match[2]))
