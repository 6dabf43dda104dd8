"""Lets threads that each hold one small picture share a batch on a GPU."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SHARED_PIXELS = 1 << 20


@dataclass(eq=False)
class _Request:
    batch: Tensor
    result: Tensor | None = None


class SharedBatches:
    """One call at a time. Whoever's turn it is takes the waiting batches of its shape along."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._turn = threading.Lock()
        self._waiting: list[_Request] = []
        self._pixels = SHARED_PIXELS

    def __call__(self, batch: Tensor) -> Tensor:
        mine = _Request(batch)
        self._waiting.append(mine)
        with self._turn:
            self._waiting.remove(mine)
            if mine.result is None:
                self._serve(mine)
        assert mine.result is not None
        return mine.result

    def _serve(self, mine: _Request) -> None:
        group, pixels = [mine], mine.batch[:, 0].numel()
        for other in list(self._waiting):
            fits = pixels + other.batch[:, 0].numel() <= self._pixels
            if fits and other.result is None and other.batch.shape[1:] == mine.batch.shape[1:]:
                group.append(other)
                pixels += other.batch[:, 0].numel()
        try:
            results = self._function(torch.cat([request.batch for request in group]))
        except Exception:
            if len(group) == 1:
                raise
            self._pixels = pixels // 2  # too many for the memory, or another's picture failed
            return self._serve(mine)
        sizes = [len(request.batch) for request in group]
        for request, result in zip(group, results.split(sizes), strict=True):
            request.result = result
