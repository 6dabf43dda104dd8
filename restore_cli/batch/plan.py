"""Inputs and options -> which file goes where. Refuses, before any work, what would lose data."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from restore_cli import formats
from restore_cli.errors import UsageError, reason
from restore_cli.system import atomic

STREAM = "-"
EXTRAS = {"compare": "{}_compare{}", "overlay": "{}_overlay{}", "legend": "{}.json"}
"""The files that may go beside an output, from its stem and its extension."""


class Shard(NamedTuple):
    part: int = 0
    parts: int = 1

    def holds(self, name: str) -> bool:
        """By the name alone, so that files that come or go move no other to another shard."""
        if self.parts == 1:
            return True
        digest = hashlib.sha256(os.fsencode(name)).digest()
        return int.from_bytes(digest[:8]) % self.parts == self.part % self.parts


@dataclass(slots=True)
class Job:
    """Paths are strings, which keeps a plan for 50,000 files small."""

    input: str
    output: str
    right: str | None = None
    extras: tuple[str, ...] = ()
    skip: bool = False
    error: str | None = None
    ours: bool = True
    """Whether it is in this run's shard."""

    def extra(self, kind: str) -> str | None:
        return EXTRAS[kind].format(*os.path.splitext(self.output)) if kind in self.extras else None

    @property
    def outputs(self) -> list[str]:
        return [self.output, *filter(None, map(self.extra, self.extras))]


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: Literal["ok", "skipped", "failed", "planned"]
    seconds: float = 0.0
    error: str | None = None
    notes: tuple[str, ...] = ()
    change_db: float = 0.0
    classes: list[dict[str, Any]] | None = None

    @classmethod
    def unworked(cls, job: Job) -> Self:
        """What the plan alone says of a job."""
        status: Any = "failed" if job.error else "skipped" if job.skip else "planned"
        return cls(job, status, error=job.error)


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    suffix: str
    listed: Sequence[str] = ()
    """Inputs from a list. Those with a relative path keep it inside an output folder."""
    output: str | None = None
    format: str | None = None
    right: str | None = None
    extras: tuple[str, ...] = ()
    keep_apart: bool = False
    """Whether inputs that differ only in their extension keep it, before the output's own."""
    overwrite: bool = False
    skip_existing: bool = False
    shard: Shard = Shard()  # noqa: RUF009


def read_list(source: str) -> list[str]:
    """The names in a file or on stdin: NUL-separated if there is a NUL, else one a line."""
    try:
        data = sys.stdin.buffer.read() if source == STREAM else Path(source).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the list {source}: {reason(error).lower()}.") from error
    data = data.removeprefix(b"\xef\xbb\xbf")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"The list {source} is UTF-16; save it as UTF-8.")
    return [
        os.fsdecode(n) for n in (data.split(b"\0") if b"\0" in data else data.splitlines()) if n
    ]


def make(request: Request) -> list[Job]:
    if request.overwrite and request.skip_existing:
        raise UsageError("Choose --overwrite or --skip-existing, not both.")
    jobs = _without_repeats(list(_jobs(request)), request)
    if request.keep_apart:
        _keep_apart(jobs)
    if request.output == STREAM and len(jobs) > 1:
        raise UsageError("Only one picture can go to stdout.")
    for job in jobs:
        if request.extras and job.output == STREAM:
            raise UsageError(f"--{request.extras[-1]} needs an output file to go beside.")
        job.extras = request.extras
    _check_outputs(jobs, request)
    return [job for job in jobs if job.ours]


def _jobs(request: Request) -> Iterator[Job]:
    names, output = [*request.inputs, *request.listed], request.output
    alone = len(names) == 1 and not request.listed
    if request.format:
        formats.format_of(request.format)
    if STREAM in request.inputs and not alone:
        raise UsageError("stdin (-) must be the only input.")
    if request.right and not alone:
        raise UsageError("--right goes with one input: a file, or a folder.")
    if output and (output == STREAM or _names_a_file(output, names[0] if alone else None)):
        if not alone or os.path.isdir(names[0]):
            raise UsageError(f"The output {output} holds one picture; name a folder for several.")
        if output != STREAM:
            kind = formats.format_of(Path(output).suffix)
            if request.format and formats.format_of(request.format) != kind:
                raise UsageError(f"--format {request.format} contradicts the name {output}.")
        yield _file_job(names[0], output, request)
    elif request.inputs and names[0] == STREAM:
        if output:
            raise UsageError("stdin has no name to keep; give -o a file name, or -.")
        yield Job(STREAM, STREAM, request.right)
    else:
        for index, name in enumerate(names):
            path = Path(name)
            keeps_path = index >= len(request.inputs) and not path.anchor and ".." not in path.parts
            if os.path.isdir(name):
                yield from _folder_jobs(path, request, alone=alone, keeps_path=keeps_path)
                continue
            if output:
                target = Path(output, path if keeps_path else path.name)
            else:
                target = path.parent / f"{path.stem}_{request.suffix}{path.suffix}"
            yield _file_job(name, _with_format(str(target), request.format), request)


def _names_a_file(output: str, only_input: str | None) -> bool:
    if os.path.isdir(output) or output.endswith(("/", os.sep)):
        return False
    extension = Path(output).suffix.lower()
    one_file = only_input is not None and not os.path.isdir(only_input)
    return extension in formats.WRITABLE or (one_file and extension[1:2].isalpha())


def _file_job(name: str, output: str, request: Request) -> Job:
    exists = name == STREAM or os.path.exists(name)
    ours = request.shard.holds(Path(name).as_posix())
    error = None if exists else "no such file or folder"
    return Job(name, output, request.right, error=error, ours=ours)


def _folder_jobs(folder: Path, request: Request, *, alone: bool, keeps_path: bool) -> Iterator[Job]:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    if request.output:
        target = Path(request.output, "" if alone else folder if keeps_path else named.name)
    else:
        target = named.parent / f"{named.name}_{request.suffix}"
    empty = True
    for name in formats.walk(folder, skip=Path(request.output or target)):
        empty = False
        output = _with_format(os.path.join(target, name), request.format)
        right = request.right and os.path.join(request.right, name)
        yield Job(os.path.join(folder, name), output, right, ours=request.shard.holds(name))
    if empty:
        yield Job(str(folder), str(target), error="the folder has no pictures")


def _with_format(name: str, wanted: str | None) -> str:
    stem, extension = os.path.splitext(name)
    if wanted and formats.WRITABLE.get(extension.lower()) != formats.format_of(wanted):
        return f"{stem}.{wanted.lower().lstrip('.')}"
    if extension.lower() in formats.WRITABLE:
        return name
    return f"{name}.png"  # after the old extension, so that it cannot take a neighbour's name


def _keep_apart(jobs: list[Job]) -> None:
    uses = Counter(job.output for job in jobs)
    for job in jobs:
        (stem, new), old = os.path.splitext(job.output), os.path.splitext(job.input)[1]
        if uses[job.output] > 1 and old != new:
            job.output = stem + old + new


class _Places:
    """Tells when two names are the same directory entry, whether or not it exists yet."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        folder, file = os.path.split(name)
        if folder not in self._folders:
            self._folders[folder] = os.path.realpath(folder)
        place = os.path.join(self._folders[folder], file)
        return place if sys.platform == "linux" else place.casefold()


def _without_repeats(jobs: list[Job], request: Request) -> list[Job]:
    """Drop what was named twice. When finishing a job, also drop its earlier results, which a
    pattern like `*.png` catches."""
    place = _Places()
    unique: dict[str, Job] = {}
    for job in jobs:
        unique.setdefault(place(job.input), job)
    if request.output or not request.skip_existing:
        return list(unique.values())
    made = {place(job.output) for job in jobs if not job.error}
    made |= {form.format(*os.path.splitext(name)) for name in made for form in EXTRAS.values()}
    return [job for key, job in unique.items() if key not in made or job.input == STREAM]


def _identity(name: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(name)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def _check_outputs(jobs: list[Job], request: Request) -> None:
    place, owners = _Places(), dict[str, Job]()
    sources = {_identity(name): name for job in jobs for name in (job.input, job.right) if name}
    obstacles: dict[str, str | None] = {}
    existing: list[str] = []
    for job in jobs:
        if job.error or job.output == STREAM:
            continue
        outputs = job.outputs
        for name in outputs:
            if (owner := owners.setdefault(place(name), job)) is not job:
                raise UsageError(f"{owner.input} and {job.input} would both be written to {name}.")
        present = {name: found for name in outputs if (found := _identity(name))}
        for name, found in present.items():
            if found in sources:
                raise UsageError(
                    f"The output {name} is the input {sources[found]}; choose another."
                )
        if not job.ours:
            continue
        job.skip = request.skip_existing and len(present) == len(outputs)
        existing += present
        if (folder := os.path.dirname(job.output)) not in obstacles:
            obstacles[folder] = atomic.obstacle(Path(job.output))
        if obstacles[folder] and not job.skip:
            job.error = f"cannot write {job.output}: {obstacles[folder]}"
    if existing and not (request.overwrite or request.skip_existing):
        what = f"and {len(existing) - 1} more outputs exist" if existing[1:] else "exists"
        raise UsageError(f"{existing[0]} {what}. Pass --overwrite or --skip-existing.")
