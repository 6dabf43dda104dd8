"""Files in, files out, one outcome per file, in order. A bad file never stops the rest."""

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from restore_cli import images
from restore_cli.batch.handlers import Handler, make_room
from restore_cli.batch.plan import STREAM, Job, Outcome
from restore_cli.errors import ImageError
from restore_cli.images import Picture
from restore_cli.inference.pipeline import COPIES_HELD
from restore_cli.system import machine, workers

IN_FLIGHT_BYTES = 1 << 30
IN_FLIGHT_ON_A_GPU = 8


class _Flight(NamedTuple):
    outcome: Future[Outcome]
    size: int
    handler: Handler


class Batch:
    """The calling thread decodes the next picture while others work on and write earlier ones.

    There is a handler for each device, and a picture goes to the one with the least to do.
    """

    def __init__(
        self, handlers: Sequence[Handler], on_tiles: Callable[[Job, float, int], None]
    ) -> None:
        self.handlers, self.on_tiles = handlers, on_tiles
        self.stop = threading.Event()

    def run(self, jobs: Iterable[Job], on_outcome: Callable[[Outcome], None]) -> None:
        engines = [handler.model.engine for handler in self.handlers]
        on_cpu = min(workers.count(), 8) + 1
        width = sum(IN_FLIGHT_ON_A_GPU if engine.batches_tiles else on_cpu for engine in engines)
        limits = [e.allowance // 2 for e in engines if e.allowance and not e.batches_tiles]
        budget = min(IN_FLIGHT_BYTES * len(engines), machine.free_memory() // 2, *limits)
        flying: deque[_Flight] = deque()

        def land_until(count: int, room: float) -> None:
            while flying and (
                len(flying) > count
                or sum(f.size for f in flying) > room
                or flying[0].outcome.done()
            ):
                on_outcome(flying.popleft().outcome.result())

        with ThreadPoolExecutor(width, thread_name_prefix="restore-file") as pool:
            try:
                for job in jobs:
                    busy = Counter(f.handler for f in flying if not f.outcome.done())
                    handler = min(self.handlers, key=busy.__getitem__)
                    work, size = self._open(job, handler)
                    land_until(width - 1, budget - size)
                    flying.append(_Flight(pool.submit(work), size, handler))
                    if limits:  # the next picture's pixels would count against the limit too
                        land_until(width, budget)
                land_until(0, 0)
            finally:
                self.stop.set()

    def _open(self, job: Job, handler: Handler) -> tuple[Callable[[], Outcome], int]:
        """The rest of the job's work, and the main memory that it will take."""
        if job.skip or job.error:
            return partial(Outcome.unworked, job), 0
        started = time.perf_counter()
        try:
            source = sys.stdin.buffer.read() if job.input == STREAM else job.input
            views = [images.read(source, max_megapixels=handler.order.max_megapixels)]
            if job.right:
                views.append(images.read_named(job.right))
            make_room(views[0])
            working = handler.admit(job, views[0])
        except ImageError as error:
            return partial(Outcome, job, "failed", error=str(error)), 0
        size = COPIES_HELD * views[0].pixels.nbytes + working * (handler.model.device == "cpu")
        return partial(self._finish, job, handler, views, time.perf_counter() - started), size

    def _finish(self, job: Job, handler: Handler, views: list[Picture], seconds: float) -> Outcome:
        started = time.perf_counter() - seconds
        try:
            with workers.stopping_on(self.stop):
                outcome = handler.finish(job, views, partial(self.on_tiles, job))
        except (ImageError, MemoryError) as error:
            return Outcome(job, "failed", error=str(error) or "out of memory")
        return replace(outcome, seconds=time.perf_counter() - started)
