"""Reports a batch: each outcome as it comes, and the run as a whole at the end."""

import os
import sys
import time
from collections import Counter

from restore_cli.batch.plan import STREAM, Job, Outcome
from restore_cli.cli.display import Display, duration, emit_json, plain, table
from restore_cli.errors import RestoreError, UsageError
from restore_cli.tasks import Task

UNCHANGED_DB = 45.0


def _around(place: str, output: str) -> str:
    """The nearest folder that holds both."""
    while (place := os.path.dirname(place)) != os.path.dirname(place):
        if output.startswith(os.path.join(place, "")):
            break
    return os.path.join(place or os.curdir, "")


class Tally:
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
        self.stdout = sys.stdout  # while Ray runs, that name is diverted
        self.unchanged = 0
        self.to_do = sum(not (job.skip or job.error) for job in jobs)
        self.finished = 0
        self.under_way: dict[str, float] = {}
        self.place: str | None = None
        self.shares: Counter[str] = Counter()

    def tiles(self, job: Job, done: float, total: int) -> None:
        self.under_way[job.input] = done / total
        self._show_progress(f"tile {min(int(done) + 1, total)} of {total}")

    def _show_progress(self, *details: str) -> None:
        if self.to_do > 1:
            details = f"file {self.finished + 1} of {self.to_do}", *details
        detail = ", ".join(details)
        share = (self.finished + sum(self.under_way.copy().values())) / self.to_do
        self.display.progress(f"{self.task.name} with {self.model}", min(share, 1), detail)

    def record(self, outcome: Outcome) -> None:
        job = outcome.job
        self.counts[outcome.status] += 1
        self.under_way.pop(job.input, None)
        self.finished += not (job.skip or job.error)
        if outcome.status == "ok":
            self.unchanged += outcome.change_db > UNCHANGED_DB
            self.shares.update({entry["name"]: entry["share"] for entry in outcome.classes or ()})
            self.place = _around(self.place, job.output) if self.place else job.output
            if self.finished < self.to_do and not self.under_way:
                self._show_progress()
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
        if self.shares and not self.display.quiet:
            rows = [(name, f"{share / done:.1%}") for name, share in self.shares.most_common()]
            table(("Class", "Share" if done == 1 else "Mean share"), rows, stderr=True)
            if self.model == "lite":
                self.display.note("lite knows street scenes only; for others use -m setr.")
        if not self.jobs and not self.display.quiet:
            self.display.note("No picture falls to this run.")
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
            | ({"classes": outcome.classes} if self.task.labels else {}),
            self.stdout,
        )
