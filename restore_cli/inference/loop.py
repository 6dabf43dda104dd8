"""The one tile loop: it spreads tiles over the workers, counts them, and retries in less memory."""

import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace

import torch

from restore_cli.engine import Engine, is_out_of_memory
from restore_cli.errors import ImageError, RestoreError, reason
from restore_cli.inference.tiling import Plan
from restore_cli.system import workers

OnAdvance = Callable[[float], None]
OnProgress = Callable[[float, int], None]
"""Called with the tiles done, in fractions for a deep network, and the number of tiles."""


class Progress:
    """Counts the tiles of all of a picture's steps."""

    def __init__(self, plans: list[Plan], on_progress: OnProgress | None) -> None:
        self.done, self.total = 0.0, sum(len(plan.boxes) for plan in plans)
        self.callers_error: Exception | None = None
        self._on_progress, self._lock = on_progress, threading.Lock()

    def advance(self, tiles: float) -> None:
        with self._lock:
            self.done += tiles
            try:
                if self._on_progress:
                    self._on_progress(min(self.done, self.total), self.total)
            except Exception as error:
                self.callers_error = error
                raise


class TileLoop(ABC):
    """A subclass says what becomes of a batch of tiles."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine, self.plan = engine, plan

    @abstractmethod
    def start(self) -> None:
        """Called before each attempt at the tiles of `plan`."""

    @abstractmethod
    def process(self, indices: range, on_advance: OnAdvance) -> None:
        """Called from several threads. `on_advance` is for `Engine.run`."""

    def smaller_tiles(self) -> Plan | None:
        return None

    def run(self, progress: Progress) -> None:
        """Whatever goes wrong in a tile is an `ImageError`."""
        done_before = progress.done
        while True:
            progress.advance(0)
            try:
                with torch.inference_mode():
                    return self._attempt(progress)
            except Exception as error:
                expected = isinstance(error, RestoreError | CancelledError)
                if expected or error is progress.callers_error:
                    raise
                if not is_out_of_memory(error):
                    raise ImageError(f"the model failed: {reason(error)}") from error
            gc.collect()  # the error's traceback holds the failed attempt's tensors
            failed, self.plan = self.plan, self._in_less_memory()
            progress.done = done_before
            progress.total += len(self.plan.boxes) - len(failed.boxes)

    def _in_less_memory(self) -> Plan:
        if self.plan.together > 1:
            return replace(self.plan, together=self.plan.together // 2)
        if smaller := self.smaller_tiles():
            return replace(smaller, together=1)
        raise ImageError(f"out of memory, even with tiles of {max(self.plan.tile_shape)} pixels")

    def _attempt(self, progress: Progress) -> None:
        def process(indices: range) -> None:
            reported = 0.0

            def on_advance(share: float) -> None:
                nonlocal reported
                share = min(share, 1 - reported)
                reported += share
                progress.advance(share * len(indices))

            self.process(indices, on_advance)
            on_advance(1)

        workers.run(type(self).start, [self])  # on a worker, as it may run the network
        tiles, together = range(len(self.plan.boxes)), self.plan.together
        # On a GPU a second batch is cut and uploaded while the first one runs.
        size, at_once = (together, 2) if self.engine.batches_tiles else (1, together)
        workers.run(process, [tiles[i : i + size] for i in tiles[::size]], at_once=at_once)
