"""Reports a batch: each outcome as it comes, and the run as a whole at the end."""

import math
import os
import sys
import time
from collections import Counter
from typing import Any

from restore_cli import tasks
from restore_cli.batch.jobs import Job, Outcome
from restore_cli.batch.plan import Plan
from restore_cli.cli.display import Display, duration, emit_json, plain, say, table
from restore_cli.system.atomic import STREAM

UNCHANGED_DB = 45.0
IDENTICAL_DB = 100.0  # JSON has no infinity


class Report(Display):
    def __init__(self, plan: Plan, *, json: bool, quiet: bool, dry_run: bool) -> None:
        from restore_cli.weights import catalog

        super().__init__(quiet=quiet or json)
        self.plan, self.json, self.dry_run = plan, json, dry_run
        self.tasks = [tasks.find(step.task) for step in plan.settings.steps]
        self.models = [
            weights.name if weights else catalog.find(task, model).name
            for task, model, weights in plan.settings.steps
        ]
        self.stdout = sys.stdout  # while Ray runs, that name is diverted
        self.started = time.monotonic()
        self.to_do = sum(job.status == "planned" for job in plan.jobs)
        self.finished = self.unchanged = 0
        self.under_way: dict[str, float] = {}
        self.counts: Counter[str] = Counter()
        self.shares: Counter[str] = Counter()
        self.devices: set[str] = set()
        self.place = ""
        self.model_notes: list[str] = []

    @property
    def model(self) -> str:
        return "+".join(dict.fromkeys(self.models))

    def note(self, message: str) -> None:
        """What is said while the models load, such as a fall-back, holds for every file."""
        if message not in self.model_notes:
            self.model_notes.append(message)
            super().note(message)

    def tiles(self, job: Job, done: float, total: int) -> None:
        self.under_way[job.input] = done / total
        self._show_progress(f"tile {min(int(done) + 1, total)} of {total}")

    def _show_progress(self, *details: str) -> None:
        if self.quiet:
            return
        if self.to_do > 1:
            details = f"file {self.finished + 1} of {self.to_do}", *details
        share = (self.finished + sum(self.under_way.copy().values())) / self.to_do
        label = f"{'+'.join(task.name for task in self.tasks)} with {self.model}"
        self.progress(label, min(share, 1), ", ".join(details))

    def record(self, outcome: Outcome) -> None:
        job = outcome.job
        self.under_way.pop(job.input, None)
        self.finished += job.status == "planned"
        if outcome.status == "ok":
            self.unchanged += _is_unchanged(outcome)
            self.shares.update({entry["name"]: entry["share"] for entry in outcome.classes or ()})
            self.devices.add(f"{outcome.device} ({outcome.precision})")
            self.place = _common_folder(self.place, job.output) if self.place else job.output
            if self.finished < self.to_do and not self.under_way:
                self._show_progress()
        name = "stdin" if job.input == STREAM else job.input
        if outcome.error or outcome.notes:
            super().note(f"{name}: {outcome.error or '; '.join(outcome.notes)}")
        if self.dry_run and not (self.json or outcome.error):
            skipped = " (exists, skipped)" if outcome.status == "skipped" else ""
            print(plain(f"{name} -> {job.output}{skipped}"))
        self._count(outcome)

    def abandon(self, error: str) -> None:
        """A script that reads the JSON learns of every file, even if no model could be had."""
        for job in self.plan.jobs[self.counts.total() :]:
            planned = job.status == "planned"
            self._count(Outcome(job, "failed", error) if planned else job.as_planned())

    def _count(self, outcome: Outcome) -> None:
        self.counts[outcome.status] += 1
        if self.json:
            emit_json(self._as_json(outcome), self.stdout)

    def _as_json(self, outcome: Outcome) -> dict[str, Any]:
        notes, change = [*outcome.notes], outcome.change_db
        if outcome.status == "ok":
            notes += self.model_notes
        if _is_unchanged(outcome):
            notes.append(self._unchanged_note("the picture"))
        steps = [task.name for task in self.tasks] if outcome.status == "planned" else outcome.steps
        change_db = None if change is None or math.isnan(change) else min(change, IDENTICAL_DB)
        record: dict[str, Any] = {
            "input": outcome.job.input,
            "output": outcome.job.output,
            "status": outcome.status,
            "model": self.model,
            "models": self.models,
            "steps": steps,
            "change_db": change_db and round(change_db, 2),
            "device": outcome.device,
            "precision": outcome.precision,
            "seconds": round(outcome.seconds, 3),
            "error": outcome.error,
            "notes": notes,
        }
        if self.tasks[-1].labels:
            record["classes"] = outcome.classes
        if self.plan.left_out and self.counts.total() == len(self.plan.jobs):
            record["left_out"] = self.plan.left_out
        return record

    def _unchanged_note(self, which: str) -> str:
        hint = f" with -m: {self.tasks[0].advice}" if len(self.tasks) == 1 else ""
        return (
            f"{self.model} changed almost nothing in {which}. If there is damage, try another "
            f"model{hint}."
        )

    def finish(self) -> int:
        """Say the last lines; return the exit status."""
        self.clear()
        if not self.quiet:
            self._summarise()
        return int(self.counts["failed"] > 0)

    def _summarise(self) -> None:
        done, failed, skipped = (self.counts[key] for key in ("ok", "failed", "skipped"))
        if self.unchanged * 2 > done:
            which = "the picture" if done == 1 else f"{self.unchanged} of {done} pictures"
            say(self._unchanged_note(which))
        if self.shares:
            rows = [(name, f"{share / done:.1%}") for name, share in self.shares.most_common()]
            table(("Class", "Share" if done == 1 else "Mean share"), rows, stderr=True)
        if left_out := self.plan.left_out:
            kinds = [f"{count} {kind}" for kind, count in left_out.most_common()]
            listed = ", ".join(kinds if len(kinds) <= 8 else [*kinds[:8], "..."])
            say(f"Left out {_counted(left_out.total(), 'file')}: {listed}.")
        parts = [] if self.plan.jobs else ["No picture falls to this run."]
        if done:
            seconds = duration(time.monotonic() - self.started)
            parts.append(
                f"{self.plan.verb.capitalize()} {_counted(done, 'picture')} with {self.model} on "
                f"{', '.join(sorted(self.devices))} in {seconds}: "
                f"{'stdout' if self.place == STREAM else self.place}"
            )
        if failed and len(self.plan.jobs) > 1:
            parts.append(f"{failed} failed")
        if skipped:
            parts.append(f"{skipped} skipped")
        if parts:
            say("; ".join(parts))


def _is_unchanged(outcome: Outcome) -> bool:
    return (outcome.change_db or 0) > UNCHANGED_DB


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _common_folder(place: str, output: str) -> str:
    """The nearest folder that holds both."""
    while (place := os.path.dirname(place)) != os.path.dirname(place):
        if output.startswith(os.path.join(place, "")):
            break
    return os.path.join(place or os.curdir, "")
