"""What the five commands on files share: the options of a batch, and running it."""

import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from restore_cli import formats
from restore_cli.batch import plan
from restore_cli.batch.order import Order
from restore_cli.batch.plan import STREAM, Job, Outcome
from restore_cli.cli import options
from restore_cli.cli.display import Display
from restore_cli.cli.tally import Tally
from restore_cli.errors import RestoreError, UsageError
from restore_cli.tasks import Task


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
            help="jpg, png, tif, webp, avif, heic, bmp. Default: the input's; a mask is png.",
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


def request_for(task: Task, files: Files, batching: Batching) -> plan.Request:
    if not files.inputs and not batching.files_from:
        raise UsageError(f"Name a picture or a folder: restore {task.name} photo.jpg")
    return plan.Request(
        files.inputs or [],
        task.suffix,
        listed=plan.read_list(batching.files_from) if batching.files_from else [],
        output=files.output,
        format=batching.format,
        overwrite=batching.overwrite,
        skip_existing=batching.skip_existing,
        shard=_parse_shard(batching.shard),
    )


def order_for(
    task: Task, files: Files, batching: Batching, running: options.Running, **model: Any
) -> Order:
    return Order(
        task.name,
        {"model": files.model, "weights": files.weights, **running.for_loading(), **model},
        batching.format,
        batching.quality,
        batching.strip_metadata,
        batching.max_megapixels,
    )


def run(
    task: Task, request: plan.Request, order: Order, batching: Batching, running: options.Running
) -> None:
    from restore_cli.weights import catalog

    started, weights = time.monotonic(), order.model["weights"]
    name = weights.name if weights else catalog.find(task.name, order.model["model"]).name
    jobs = plan.make(request)
    _check_streams(jobs, json=running.json, ray=bool(batching.ray))
    with Display(quiet=running.quiet or running.json) as display:
        tally = Tally(task, name, jobs, display, json=running.json, verbose=batching.dry_run)
        where = None
        if batching.dry_run or all(job.skip or job.error for job in jobs):
            for job in jobs:
                tally.record(Outcome.unworked(job))
        else:
            try:
                work = _prepare(order, running.device, batching.ray, tally)
            except RestoreError as error:
                tally.abandon(error)
                raise
            where = work(jobs)
        raise typer.Exit(tally.finish(where, started))


def _prepare(
    order: Order, device: str, ray: str | None, tally: Tally
) -> Callable[[list[Job]], str]:
    """Load the model on each device. The function returned does the jobs and says on what."""
    from restore_cli.batch import cluster
    from restore_cli.batch.batch import Batch
    from restore_cli.batch.handlers import open_handler
    from restore_cli.engine import choose_devices

    if ray:
        if device not in ("auto", "cpu", "cuda"):
            raise UsageError("Ray assigns the devices: with --ray, --device is auto, cpu or cuda.")
        # Loading here first finds a wrong model once, instead of once for each picture.
        trial = replace(order, model={**order.model, "precision": "fp32", "max_memory": None})
        checked = open_handler(trial, "cpu", tally.display)
        tally.model, pinned = checked.model.name, checked.pinned(order)
        return lambda jobs: cluster.run(ray, pinned, device, jobs, tally.record)
    first, *others = map(str, choose_devices(device))
    handlers = [open_handler(order, first, tally.display)]
    handlers += [open_handler(handlers[0].pinned(order), name, tally.display) for name in others]
    tally.model = handlers[0].model.name

    def work(jobs: list[Job]) -> str:
        Batch(handlers, tally.tiles).run(jobs, tally.record)
        return ", ".join(f"{h.model.device} ({h.model.precision})" for h in handlers)

    return work


def _check_streams(jobs: list[Job], *, json: bool, ray: bool) -> None:
    if ray and any(STREAM in (job.input, job.output) for job in jobs):
        raise UsageError("--ray works on files, not on stdin or stdout.")
    if any(job.output == STREAM for job in jobs):
        if json:
            raise UsageError("stdout cannot carry both the picture and --json.")
        if sys.stdout.isatty():
            raise UsageError("stdout is a terminal; redirect it, or name a file with -o.")


def _parse_shard(text: str | None) -> plan.Shard:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", "0/1" if text is None else text)
    if not match or int(match[1]) > int(match[2]):
        raise UsageError(f"--shard takes I/N with I at most N, such as 2/8, not '{text}'.")
    return plan.Shard(int(match[1]), int(match[2]))
