"""`denoise`, `deblur`, `derain` and `dehaze`: one command, made once for each task."""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from restore_cli import formats
from restore_cli.cli import options
from restore_cli.cli.display import Display, duration, emit_json, plain
from restore_cli.errors import RestoreError, UsageError
from restore_cli.jobs import plan
from restore_cli.jobs.plan import STREAM, Job, Outcome
from restore_cli.tasks import Task

UNCHANGED_DB = 45.0


def help_for(task: Task) -> str:
    return (
        f"{task.summary}\n\nModels: {task.advice}. The default is {task.default}; "
        f"'best' is {task.best}. 'restore models' lists them all.\n\n\b\nExamples:\n"
        f"  restore {task.name} photo.jpg\n"
        f"  restore {task.name} photos/ -o clean/ -m best --skip-existing\n"
        f"  restore {task.name} - < in.png > out.png"
    )


def command_for(task: Task) -> Callable[..., None]:
    def command(
        inputs: Annotated[
            list[str] | None, Argument(metavar="INPUT...", help="Files, folders, or - for stdin.")
        ] = None,
        output: Annotated[
            str | None,
            Option(
                "--output",
                "-o",
                metavar="PATH",
                help=f"A file, a folder, or - for stdout. Default: NAME_{task.suffix} beside it.",
            ),
        ] = None,
        model: Annotated[str | None, options.model_option("The model to run.")] = None,
        weights: options.Weights = None,
        strength: Annotated[
            float, Option(metavar="X", help="0 returns the input, 1 the full result.")
        ] = 1.0,
        right: Annotated[
            str | None,
            Option(
                metavar="PATH",
                help="For a dual-pixel model: the right view, or a folder of them.",
                hidden=task.name != "deblur",
            ),
        ] = None,
        format: Annotated[
            str | None,
            Option(
                metavar="EXT", help="jpg, png, tif, webp, avif, heic, bmp. Default: the input's."
            ),
        ] = None,
        quality: Annotated[
            int | None, Option(min=1, max=100, metavar="N", help="For lossy formats. Default: 95.")
        ] = None,
        strip_metadata: Annotated[
            bool, Option("--strip-metadata", help="Keep only the colour profile.")
        ] = False,
        compare: Annotated[
            bool, Option("--compare", help="Also write input and result side by side.")
        ] = False,
        crop: Annotated[
            str | None, Option(metavar="X,Y,W,H", help="Restore only this part, as a preview.")
        ] = None,
        files_from: Annotated[
            str | None,
            Option(metavar="FILE", help="More inputs: one a line or NUL-separated; - is stdin."),
        ] = None,
        overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs.")] = False,
        skip_existing: Annotated[
            bool, Option("--skip-existing", help="Pass over inputs whose output exists.")
        ] = False,
        dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and stop.")] = False,
        max_megapixels: Annotated[
            float, Option(metavar="N", help="Refuse larger pictures.")
        ] = formats.MAX_MEGAPIXELS,
        tile: options.Tile = None,
        overlap: options.Overlap = None,
        device: options.Device = "auto",
        precision: options.Precision = "auto",
        offline: options.Offline = False,
        json: options.Json = False,
        quiet: options.Quiet = False,
    ) -> None:
        from restore_cli import catalog

        started, region = time.monotonic(), _parse_crop(crop)
        if not inputs and not files_from:
            raise UsageError(f"Name a picture or a folder: restore {task.name} photo.jpg")
        name = weights.name if weights else catalog.find(task.name, model).name
        jobs = plan.make(
            plan.Request(
                inputs or [],
                task.suffix + "_crop" * bool(crop),
                listed=plan.read_list(files_from) if files_from else [],
                output=output,
                format=format,
                right=right,
                compare=compare,
                overwrite=overwrite,
                skip_existing=skip_existing,
            )
        )
        if any(job.output == STREAM for job in jobs) and (json or sys.stdout.isatty()):
            raise UsageError(
                "stdout cannot carry both the picture and --json."
                if json
                else "stdout is a terminal; redirect it, or name a file with -o."
            )
        with Display(quiet=quiet or json) as display:
            tally = Tally(task, name, jobs, display, json=json, verbose=dry_run)
            if dry_run or all(job.skip or job.error for job in jobs):
                for job in jobs:
                    tally.record(Outcome.unworked(job))
                raise typer.Exit(tally.finish(None, started))

            from restore_cli import api
            from restore_cli.jobs.batch import Batch, Settings

            try:
                restorer = api.load(
                    task.name,
                    model,
                    weights=weights,
                    device=device,
                    precision=precision,
                    tile=tile,
                    overlap=overlap,
                    strength=strength,
                    offline=offline,
                    listener=display,
                )
            except RestoreError as error:
                tally.abandon(error)
                raise
            tally.model = restorer.name
            settings = Settings(format, quality, strip_metadata, region, max_megapixels)
            Batch(restorer, settings, tally.tiles).run(jobs, tally.record)
            raise typer.Exit(tally.finish(f"{restorer.device} ({restorer.precision})", started))

    return command


def _parse_crop(text: str | None) -> tuple[int, int, int, int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+,\d+,[1-9]\d*,[1-9]\d*", text.replace(" ", "")):
        raise UsageError(f"--crop takes X,Y,W,H in pixels, such as 100,200,512,512, not '{text}'.")
    x, y, width, height = map(int, text.split(","))
    return x, y, width, height


def _around(place: str, output: str) -> str:
    """The nearest folder that holds both."""
    while (place := os.path.dirname(place)) != os.path.dirname(place):
        if output.startswith(os.path.join(place, "")):
            break
    return os.path.join(place or os.curdir, "")


class Tally:
    """Reports each outcome as it comes, and the run as a whole at the end."""

    def __init__(
        self,
        task: Task,
        model: str,
        jobs: list[Job],
        display: Display,
        *,
        json: bool,
        verbose: bool,
    ) -> None:
        self.task, self.model, self.jobs, self.display = task, model, jobs, display
        self.json, self.verbose = json, verbose
        self.counts: Counter[str] = Counter()
        self.unchanged = 0
        self.to_do = sum(not (job.skip or job.error) for job in jobs)
        self.finished = 0
        self.under_way: dict[str, float] = {}
        self.place: str | None = None

    def tiles(self, job: Job, done: float, total: int) -> None:
        self.under_way[job.input] = done / total
        detail = f"tile {min(int(done) + 1, total)} of {total}"
        if self.to_do > 1:
            detail = f"file {self.finished + 1} of {self.to_do}, {detail}"
        share = (self.finished + sum(self.under_way.copy().values())) / self.to_do
        self.display.progress(f"{self.task.name} with {self.model}", min(share, 1), detail)

    def record(self, outcome: Outcome) -> None:
        job = outcome.job
        self.counts[outcome.status] += 1
        self.under_way.pop(job.input, None)
        self.finished += not (job.skip or job.error)
        if outcome.status == "ok":
            self.unchanged += outcome.change_db > UNCHANGED_DB
            self.place = _around(self.place, job.output) if self.place else job.output
        name = "stdin" if job.input == STREAM else job.input
        if outcome.error or outcome.notes:
            self.display.note(f"{name}: {outcome.error or '; '.join(outcome.notes)}")
        if self.json:
            self._emit(outcome)
        elif self.verbose and not outcome.error:
            print(plain(f"{name} -> {job.output}" + " (exists, skipped)" * job.skip))

    def abandon(self, error: RestoreError) -> None:
        """A script that reads the JSON learns that no model could be had."""
        if self.json and not isinstance(error, UsageError):
            for job in self.jobs:
                done = job.skip or job.error
                self._emit(
                    Outcome.unworked(job) if done else Outcome(job, "failed", error=str(error))
                )

    def finish(self, device: str | None, started: float) -> int:
        """Say the last lines; return the exit status."""
        self.display.clear()
        done, failed, skipped = (self.counts[key] for key in ("ok", "failed", "skipped"))
        if self.unchanged * 2 > done and not self.display.quiet:
            which = "the picture" if done == 1 else f"{self.unchanged} of {done} pictures"
            self.display.note(
                f"{self.model} changed almost nothing in {which}. If there is damage, try "
                f"another model with -m: {self.task.advice}."
            )
        parts = [f"{failed} failed"] * (failed > 0 and len(self.jobs) > 1)
        parts += [f"{skipped} skipped"] * (skipped > 0)
        if done:
            place = "stdout" if self.place == STREAM else self.place
            what = f"{done} pictures" if done > 1 else "1 picture"
            parts.insert(
                0,
                f"{self.task.suffix.capitalize()} {what} with {self.model} "
                f"on {device} in {duration(time.monotonic() - started)}: {place}",
            )
        if parts and not self.display.quiet:
            self.display.note("; ".join(parts))
        return int(failed > 0)

    def _emit(self, outcome: Outcome) -> None:
        emit_json(
            {
                "input": outcome.job.input,
                "output": outcome.job.output,
                "status": outcome.status,
                "model": self.model,
                "seconds": round(outcome.seconds, 3),
                "error": outcome.error,
                "notes": outcome.notes,
            }
        )
