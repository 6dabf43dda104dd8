"""Reads `weights.toml`, and the user's own, into records."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from restore_cli import settings, tasks
from restore_cli.errors import UsageError, reason, suggest

PACKAGE = Path(__file__).parents[1]
BUILTIN = Path(__file__).parent / "builtin"


@dataclass(frozen=True)
class Source:
    """One place to get a file. Exactly one of the first four fields is set."""

    url: str | None = None
    hub: str | None = None
    drive_folder: str | None = None
    share_page: str | None = None
    revision: str = "main"
    mirror: bool = False
    """Not the authors' own copy, so it is used unasked only when its hash is known."""
    sha256: str | None = None
    """When the hash is known for this copy only."""
    file: str | None = None
    """The name on the Hub, if it is not the entry's."""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.url, self.hub, self.drive_folder, self.share_page))) != 1:
            raise ValueError("a source needs one of url, hub, drive_folder and share_page")


@dataclass(frozen=True)
class Score:
    dataset: str
    psnr: float | None = None
    ssim: float | None = None
    sigma: float | None = None
    miou: float | None = None

    def __post_init__(self) -> None:
        if (self.psnr is None) == (self.miou is None):
            raise ValueError("a score needs either psnr or miou")

    def __str__(self) -> str:
        figure = f"{self.miou:.2f} mIoU" if self.psnr is None else f"{self.psnr:.2f} dB"
        return f"{figure} on {self.dataset}" + f", sigma {self.sigma}" * bool(self.sigma)


@dataclass(frozen=True)
class Entry:
    task: str
    name: str
    file: str
    about: str = ""
    arch: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    builtin: bool = False
    size: int | None = None
    rough_size: int | None = None
    sha256: str | None = None
    licence: str = "unknown"
    sources: tuple[Source, ...] = ()
    scores: tuple[Score, ...] = ()
    needs: str | None = None
    """The entry of the same task that holds this model's encoder."""
    folder: Path | None = None
    """Where the file lies if it is not downloaded."""

    @property
    def path(self) -> Path:
        return (self.folder or settings.cache_folder() / self.task) / self.file

    @property
    def is_default(self) -> bool:
        return tasks.find(self.task).default == self.name

    @property
    def is_encoder(self) -> bool:
        """Whether it is only what another entry `needs`."""
        return self.arch == "dinov2"

    @property
    def score(self) -> Score | None:
        """The one to quote: the first, or of a blind model's several, the one at sigma 25."""
        usual = (score for score in self.scores if score.sigma in (None, 25))
        return next(usual, self.scores[0] if self.scores else None)

    def __str__(self) -> str:
        return f"{self.task}/{self.name}"


def entries() -> list[Entry]:
    """Every model. A user's entry replaces one of ours that has the same task and name."""
    # A wheel has the file inside the package; a checkout has it one folder up.
    ours = next(
        p for p in (PACKAGE / "weights.toml", PACKAGE.parent / "weights.toml") if p.exists()
    )
    files = filter(None, (ours, settings.user_catalog()))
    return list({str(entry): entry for path in files for entry in _read(path)}.values())


def find(task: str, name: str | None = None) -> Entry:
    """A task's model by name, its `best`, or with no name its default."""
    row, everything = tasks.find(task), entries()
    name = {None: row.default, "best": row.best}.get(name, name) or ""
    known = {entry.name: entry for entry in everything if entry.task == task}
    if name in known:
        return known[name]
    if others := [entry.task for entry in everything if entry.name == name]:
        hint = f"It is a model for {' and '.join(others)}."
    elif name.endswith((".pth", ".pt", ".safetensors")):
        hint = "A file goes after --weights."
    else:
        hint = suggest(name, [*known, "best"])
    raise UsageError(f"There is no {task} model '{name}'. {hint}")


def _read(path: Path) -> list[Entry]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("model")
        if not isinstance(tables, list):
            raise ValueError("it has no [[model]] table")
        return [_entry(table, path.parent) for table in tables]
    except (OSError, ValueError, TypeError, UsageError) as error:
        cause = reason(error).split("__init__() ")[-1]
        raise UsageError(f"Cannot use the catalogue {path}: {cause}.") from error


def _entry(table: dict[str, Any], beside: Path) -> Entry:
    sources = tuple(Source(**source) for source in table.pop("sources", ()))
    scores = tuple(Score(**score) for score in table.pop("scores", ()))
    folder = BUILTIN if table.get("builtin") else None if sources else beside
    entry = Entry(**table, sources=sources, scores=scores, folder=folder)
    tasks.find(entry.task)
    if sources and Path(entry.file).name != entry.file:
        raise ValueError(f"the file of {entry} is downloaded, so it must be a bare name")
    return entry
