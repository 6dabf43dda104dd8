"""What the training loop needs to know about a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.random import Generator
from torch import Tensor

from restore_cli.data.pairing import Pair
from restore_cli.errors import UsageError

FEWEST_PICTURES = 4
HELD_BACK = 0.03
MOST_HELD_BACK = 16


class Course(Protocol):
    measure: str
    """What `score` is: psnr or miou."""
    summary: str
    """What is trained on, in a few words."""

    def batch(self, step: int, done: float) -> Sequence[Any]:
        """The samples of a step, when this share of the budget is spent."""

    def loss(self, samples: Sequence[Any], done: float) -> Tensor:
        """The sum over the samples."""

    def score(self) -> float:
        """On the held-back pictures; higher is better."""

    def baseline(self) -> float:
        """The score of doing nothing."""


def check_count(found: Sequence[Pair], folders: Sequence[str]) -> None:
    if len(found) < FEWEST_PICTURES:
        raise UsageError(
            f"Training needs at least {FEWEST_PICTURES} pictures, one of them for validation; "
            f"found {len(found)} in {', '.join(folders)}."
        )


def hold_back(pairs: Sequence[Pair], rng: Generator) -> tuple[list[Pair], list[Pair]]:
    """Those to train on, and those to validate on. Inputs that share a target stay together."""
    targets = sorted({pair.target for pair in pairs})
    count = min(MOST_HELD_BACK, max(1, round(len(targets) * HELD_BACK)), len(targets) - 1)
    held: set[Path] = {targets[i] for i in rng.permutation(len(targets))[:count]}
    return [p for p in pairs if p.target not in held], [p for p in pairs if p.target in held]
