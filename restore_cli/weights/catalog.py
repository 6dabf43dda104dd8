"""Reads `weights.toml`, and the user's own, into records."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from restore_cli import settings, tasks
from restore_cli.errors import UsageError, reason, suggest

PACKAGE = Path(__file__).parents[1]
BUILTIN = Path(__file__).parent / "builtin"

Sha256 = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")]
Figure = Annotated[float, Meta(ge=0, le=255)]
Text = Annotated[str, Meta(pattern="^[^\\x00]+$")]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the catalogue."""


class Source(Record, frozen=True):
    """One place to get a file. Exactly one of the first four fields is set."""

    url: str | None = None
    hub: str | None = None
    drive_folder: str | None = None
    share_page: str | None = None
    revision: str = "main"
    mirror: bool = False
    """Not the authors' own copy, so it is used unasked only when its hash is known."""
    sha256: Sha256 | None = None
    """When the hash is known for this copy only."""
    file: str | None = None
    """The name on the Hub, if it is not the entry's."""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.url, self.hub, self.drive_folder, self.share_page))) != 1:
            raise ValueError("a source needs one of url, hub, drive_folder and share_page")


class Score(Record, frozen=True):
    dataset: Text
    psnr: Figure | None = None
    ssim: Figure | None = None
    sigma: Figure | None = None
    miou: Figure | None = None

    def __post_init__(self) -> None:
        if (self.psnr is None) == (self.miou is None):
            raise ValueError("a score needs either psnr or miou")

    def __str__(self) -> str:
        figure = f"{self.miou:.2f} mIoU" if self.psnr is None else f"{self.psnr:.2f} dB"
        return f"{figure} on {self.dataset}" + (f", sigma {self.sigma:g}" if self.sigma else "")


class Entry(Record, frozen=True):
    task: str
    name: Text
    file: Text
    about: str = ""
    arch: str | None = None
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    builtin: bool = False
    size: int | None = None
    rough_size: int | None = None
    sha256: Sha256 | None = None
    licence: str = "unknown"
    sources: tuple[Source, ...] = ()
    scores: tuple[Score, ...] = ()
    needs: str | None = None
    """The entry of the same task that holds this model's encoder."""
    is_encoder: bool = False
    """Whether it is only what another entry `needs`."""
    folder: Path | None = None
    """Where the file lies if it is not downloaded. It cannot be set in the catalogue."""

    def __post_init__(self) -> None:
        if self.task not in tasks.TASKS:
            raise ValueError(f"there is no task '{self.task}'. {suggest(self.task, tasks.TASKS)}")
        if self.sources and (Path(self.file).name != self.file or self.file == ".."):
            raise ValueError(f"the file of {self} is downloaded, so it must be a bare name")

    @property
    def path(self) -> Path:
        return (self.folder or settings.cache_folder() / self.task) / self.file

    @property
    def is_default(self) -> bool:
        return tasks.find(self.task).default == self.name

    @property
    def score(self) -> Score | None:
        """The one to quote: the first, or of a blind model's several, the one at sigma 25."""
        usual = (score for score in self.scores if score.sigma in (None, 25))
        return next(usual, self.scores[0] if self.scores else None)

    def __str__(self) -> str:
        return f"{self.task}/{self.name}"


class Catalog(Record, frozen=True):
    model: list[Entry]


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
        listed = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=Catalog).model
        names = [str(entry) for entry in listed]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"it lists {min(repeated)} twice")
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise UsageError(f"Cannot use the catalogue {path}: {reason(error)}.") from error
    folders = (BUILTIN if e.builtin else None if e.sources else path.parent for e in listed)
    return [msgspec.structs.replace(e, folder=f) for e, f in zip(listed, folders, strict=True)]
