"""Inputs and options -> which file goes where. Refuses, before any work, what would lose data."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from restore_cli import formats, tasks
from restore_cli.batch import selection
from restore_cli.batch.jobs import SIDE_FILES, Job, Settings
from restore_cli.errors import UsageError
from restore_cli.system import atomic
from restore_cli.system.atomic import STREAM


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    files_from: str | None = None
    """A list of more inputs. Those with a relative path keep it inside an output folder."""
    output: str | None = None
    right: str | None = None
    side_kinds: tuple[str, ...] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    shard: selection.Shard = selection.Shard()  # noqa: RUF009


class Plan:
    """The `jobs` of this run, the `gate` for their outputs, and counts of what was `left_out`."""

    def __init__(self, request: Request, settings: Settings) -> None:
        if settings.overwrite and settings.skip_existing:
            raise UsageError("Choose --overwrite or --skip-existing, not both.")
        self.request, self.settings = request, settings
        self.left_out: Counter[str] = Counter()
        self._real_folder = cache(os.path.realpath)
        *earlier, last = (tasks.find(step.task) for step in settings.steps)
        self.verb = "restored" if earlier and not last.labels else last.suffix
        self._suffix = f"{self.verb}_crop" if settings.crop else self.verb
        jobs = self._without_repeats(list(self._jobs()))
        self._settle_names(jobs, masks=last.labels)
        others = (request.files_from, *(step.weights for step in settings.steps))
        self.gate = atomic.Gate(filter(None, others), overwrite=settings.overwrite)
        self.gate.protect(name for job in jobs for name in job.sources)
        self._check_outputs([job for job in jobs if not job.error])
        self.jobs = [job for job in jobs if job.in_shard]

    def _jobs(self) -> Iterator[Job]:
        request, output = self.request, self.request.output
        if STREAM in request.inputs and (request.inputs[1:] or request.files_from):
            raise UsageError("stdin (-) must be the only input.")
        listed = selection.read_list(request.files_from) if request.files_from else []
        names = [*request.inputs, *listed]
        alone = len(names) == 1 and not listed
        one_file = alone and not os.path.isdir(names[0])
        wanted = self.settings.format and formats.format_of(self.settings.format)
        if request.right and not alone:
            raise UsageError("--right goes with one input: a file, or a folder.")
        if one_file and (names[0] == STREAM or atomic.DESCRIPTOR.fullmatch(names[0])):
            output = output or STREAM
        self._names_output = bool(output and _names_a_file(output, one_file))
        if output and self._names_output:
            if names and not one_file:
                raise UsageError(f"The output {output} holds one picture; name a folder instead.")
            kind = wanted if atomic.is_stream(output) else formats.format_of(Path(output).suffix)
            if wanted and wanted != kind:
                raise UsageError(f"--format {self.settings.format} contradicts the name {output}.")
        elif STREAM in request.inputs:
            raise UsageError("stdin has no name to keep; give -o a file name, or -.")
        for index, name in enumerate(names):
            path = Path(name)
            keeps_path = index >= len(request.inputs) and not path.anchor and ".." not in path.parts
            if name != STREAM and os.path.isdir(name):
                yield from self._folder_jobs(path, alone=alone, keeps_path=keeps_path)
            elif self._selects(path.as_posix()):
                if output:
                    target = Path(output, path if keeps_path else path.name)
                else:
                    target = path.parent / f"{path.stem}_{self._suffix}{path.suffix}"
                named = output if output and self._names_output else self._with_format(str(target))
                job = Job(name, named, request.right, in_shard=request.shard.holds(path.as_posix()))
                exists = name == STREAM or os.path.exists(name)
                yield job if exists else job.fail("no such file or folder")

    def _folder_jobs(self, folder: Path, *, alone: bool, keeps_path: bool) -> Iterator[Job]:
        request, found = self.request, False
        named = folder if folder.name not in ("", "..") else folder.resolve()
        if request.output:
            target = Path(request.output, "" if alone else folder if keeps_path else named.name)
        else:
            target = named.parent / f"{named.name}_{self._suffix}"
        try:
            entries = list(formats.scan(folder, skip=Path(request.output or target)))
        except UsageError as error:
            yield Job(str(folder), str(target)).fail(str(error))
            return
        for name, kind, why in entries:
            if kind == "other":
                extension = os.path.splitext(name)[1].lower() or "no extension"
                self.left_out["not a file" if extension in formats.PICTURES else extension] += 1
            elif why and os.path.basename(name) == "lost+found":
                self.left_out["lost+found"] += 1
            elif self._selects(name, is_folder=bool(why)):
                found, output = True, os.path.join(target, name)
                job = Job(os.path.join(folder, name), output, in_shard=request.shard.holds(name))
                if not why:
                    job.output = self._with_format(output)
                    job.right = request.right and os.path.join(request.right, name)
                yield job.fail(f"the folder cannot be listed: {why}") if why else job
        if not found:
            which = " that the patterns select" if request.include or request.exclude else ""
            yield Job(str(folder), str(target)).fail(f"the folder has no pictures{which}")

    def _selects(self, name: str, *, is_folder: bool = False) -> bool:
        include, exclude = self.request.include, self.request.exclude
        included = is_folder or not include or selection.matches(name, include)
        if not (selected := included and not selection.matches(name, exclude)):
            self.left_out["by pattern"] += 1
        return selected

    def _with_format(self, name: str) -> str:
        (stem, extension), wanted = os.path.splitext(name), self.settings.format
        kind = formats.READABLE.get(extension.lower())
        if wanted:
            same = kind == formats.format_of(wanted)
            return name if same else f"{stem}.{wanted.lower().lstrip('.')}"
        if (default := formats.default_extension(extension)) == extension:
            return name
        # Photographers expect IMG_1.tif; the others keep their extension, to take no one's name.
        return stem + default if kind == "RAW" else name + default

    def _place(self, name: str) -> str:
        """The same for all names of one directory entry, whether or not it exists yet."""
        folder, file = os.path.split(name)
        place = os.path.join(self._real_folder(folder), file)
        return place if sys.platform == "linux" else place.casefold()

    def _without_repeats(self, jobs: list[Job]) -> list[Job]:
        """Drop what was named twice. When finishing a run, also drop its earlier results, which a
        pattern like `*.png` catches."""
        unique: dict[str, Job] = {}
        for job in jobs:
            unique.setdefault(self._place(job.input), job)
        if self.request.output or not self.settings.skip_existing:
            return list(unique.values())
        made = {self._place(job.output) for job in jobs if not job.error}
        made |= {form.format(*os.path.splitext(n)) for n in made for form in SIDE_FILES.values()}
        return [job for key, job in unique.items() if key not in made or job.input == STREAM]

    def _settle_names(self, jobs: list[Job], *, masks: bool) -> None:
        """Masks and developed raw files of like names keep their inputs' extensions, and a crop
        never takes the name of a full result."""
        uses = Counter(job.output for job in jobs)
        for job in jobs:
            (stem, new), old = os.path.splitext(job.output), os.path.splitext(job.input)[1]
            is_raw = formats.READABLE.get(old.lower()) == "RAW"
            if uses[job.output] > 1 and old != new and (masks or is_raw):
                stem += old
            job.output, job.side_kinds = stem + new, self.request.side_kinds
            if self.settings.crop and self.request.output and not self._names_output:
                while job.output in uses or job.output == stem + new:
                    job.output = f"{job.output.removesuffix(new)}_crop{new}"
            if self._names_output and atomic.is_stream(job.output):
                if asked := [kind for kind in job.side_kinds if kind != "legend"]:
                    raise UsageError(f"--{asked[0]} needs an output file to go beside.")
                job.side_kinds = ()

    def _check_outputs(self, jobs: list[Job]) -> None:
        owners: dict[str, Job] = {}
        obstacles: dict[str, str | None] = {}
        existing: list[str] = []
        for job in jobs:
            outputs = [job.output, *job.side_files.values()]
            for name in outputs:
                place = self._place(os.path.realpath(name) if os.path.islink(name) else name)
                if (other := owners.setdefault(place, job)) is not job:
                    both = f"{other.input} and {job.input}"
                    raise UsageError(f"{both} would both be written to {name}.")
            taken = list(filter(self.gate.is_taken, outputs))
            if not job.in_shard:
                continue
            if folder := next(filter(os.path.isdir, taken), None):
                job.fail(f"cannot write {folder}: it is a folder")
                continue
            derived = outputs[1:] if self._names_output else outputs
            if pipe := next(filter(atomic.is_stream, derived), None):  # it might wait for ever
                job.fail(f"cannot write {pipe}: it is a pipe or a device")
                continue
            existing += taken
            if self.settings.skip_existing and job.output in taken:
                job.status = "skipped"
                continue
            if (folder := os.path.dirname(job.output)) not in obstacles:
                obstacles[folder] = atomic.obstacle(job.output)
            if obstacles[folder]:
                job.fail(f"cannot write {job.output}: {obstacles[folder]}")
        if existing and not (self.settings.overwrite or self.settings.skip_existing):
            what = f"and {len(existing) - 1} more outputs exist" if existing[1:] else "exists"
            raise UsageError(f"{existing[0]} {what}. Pass --overwrite or --skip-existing.")


def _names_a_file(output: str, one_file: bool) -> bool:
    if atomic.is_stream(output):
        return True
    if os.path.isdir(output) or output.endswith(("/", os.sep)):
        return False
    extension = Path(output).suffix.lower()
    return extension in formats.WRITABLE or (one_file and extension[1:2].isalpha())
