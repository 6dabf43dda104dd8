"""What is to be done, to which file, and how it went: plain data that can go to another machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from restore_cli import formats

SIDE_FILES = {"compare": "{}_compare{}", "overlay": "{}_overlay{}", "legend": "{}.json"}
"""The files that may go beside an output, from its stem and its extension."""


class Step(NamedTuple):
    task: str
    model: str | None = None
    weights: Path | None = None


class Parts(NamedTuple):
    """The classes to restore, or to leave alone, and the model that finds them."""

    names: tuple[str, ...]
    excepted: bool
    segmenter: Step


@dataclass(frozen=True)
class Settings:
    """What all the jobs of a run share."""

    steps: tuple[Step, ...]
    loading: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `api.load`, for every step."""
    strength: float = 1.0
    crop: tuple[int, int, int, int] | None = None
    parts: Parts | None = None
    only: tuple[str, ...] = ()
    cutout: bool = False
    format: str | None = None
    quality: int | None = None
    strip_metadata: bool = False
    max_megapixels: float = formats.MAX_MEGAPIXELS
    overwrite: bool = False
    skip_existing: bool = False


@dataclass(slots=True)
class Job:
    """Paths are strings, which keeps a plan for 50,000 files small."""

    input: str
    output: str
    right: str | None = None
    side_kinds: tuple[str, ...] = ()
    status: Literal["planned", "skipped", "failed"] = "planned"
    error: str | None = None
    in_shard: bool = True

    @property
    def sources(self) -> list[str]:
        return [self.input, self.right] if self.right else [self.input]

    @property
    def side_files(self) -> dict[str, str]:
        parts = os.path.splitext(self.output)
        return {kind: SIDE_FILES[kind].format(*parts) for kind in self.side_kinds}

    def fail(self, error: str) -> "Job":
        self.status, self.error = "failed", error
        return self

    def as_planned(self) -> "Outcome":
        return Outcome(self, self.status, self.error)


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: Literal["ok", "planned", "skipped", "failed"]
    error: str | None = None
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    device: str | None = None
    precision: str | None = None
    steps: tuple[str, ...] = ()
    change_db: float | None = None
    classes: list[dict[str, Any]] | None = None
