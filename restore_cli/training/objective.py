"""What the training loop needs to know about a task."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from restore_cli.system import workers

Item = TypeVar("Item")
Result = TypeVar("Result")


class Objective(Protocol):
    metric: str
    """What `score` is: psnr or miou."""
    summary: str
    """What is trained on, in a few words."""

    def batch(self, step: int, done: float) -> Sequence[Any]:
        """The samples of a step, when this share of the budget is spent."""

    def loss(self, samples: Sequence[Any], done: float) -> Tensor:
        """The sum over the samples."""

    def score(self, network: Any) -> float:
        """On the validation pictures; higher is better."""

    def baseline(self) -> float:
        """The score of doing nothing."""


def map_on(
    device: torch.device, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """On the CPU's workers. A GPU is called from this thread alone: MPS crashes otherwise."""
    return workers.run(function, items) if device.type == "cpu" else list(map(function, items))
