"""Runs jobs on this machine: one outcome for each, in order."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

from restore_cli.batch.jobs import Job, Outcome
from restore_cli.batch.processor import Processor, Work, outcome_of
from restore_cli.system import machine, workers
from restore_cli.system.atomic import Gate

PENDING_BYTES = 1 << 30
PENDING_ON_A_GPU = 8
WAKE_SECONDS = 0.2  # on Windows, a wait without a time-out ignores Ctrl-C


class _Pending(NamedTuple):
    outcome: Future[Outcome]
    size: int
    processor: Processor


def run(
    processors: Sequence[Processor],
    jobs: Iterable[Job],
    gate: Gate,
    on_tiles: Callable[[Job, float, int], None] = lambda *_: None,
) -> Generator[Outcome, None, None]:
    """The calling thread decodes the next picture while others work on and write earlier ones.

    There is a processor for each device, and a picture goes to the one with the least to do.
    Closing the iterator stops the work.
    """
    engines, settings = [p.engine for p in processors], processors[0].settings
    on_cpu = min(workers.count(), 8) + 1
    width = sum(PENDING_ON_A_GPU if engine.batches_tiles else on_cpu for engine in engines)
    limits = [e.allowance // 2 for e in engines if e.allowance and not e.batches_tiles]
    budget = min(PENDING_BYTES * len(engines), machine.free_memory() // 2, *limits)
    pending: deque[_Pending] = deque()
    stop = threading.Event()

    def finish(work: Work) -> Outcome:
        try:
            with workers.stopping_on(stop):
                return work.finish(partial(on_tiles, work.job))
        except Exception as error:
            return outcome_of(error, work.job, settings)

    def start(job: Job) -> Iterator[Outcome]:
        busy = Counter(p.processor for p in pending if not p.outcome.done())
        processor = min(processors, key=busy.__getitem__)
        try:
            work = Work(processor, job, gate) if job.status == "planned" else job.as_planned()
        except Exception as error:
            work = outcome_of(error, job, settings)
        size = work.main_memory if isinstance(work, Work) else 0
        yield from collect(width - 1, budget - size)
        future = pool.submit(finish, work) if isinstance(work, Work) else pool.submit(lambda: work)
        pending.append(_Pending(future, size, processor))

    def collect(count: int, room: float) -> Iterator[Outcome]:
        """Take what is done, and wait until at most `count` jobs of `room` bytes are pending."""
        while pending:
            if pending[0].outcome.done():
                yield pending.popleft().outcome.result()
            elif len(pending) > count or sum(p.size for p in pending) > room:
                wait([pending[0].outcome], WAKE_SECONDS)
            else:
                return

    with ThreadPoolExecutor(width, thread_name_prefix="restore-file") as pool:
        try:
            for job in jobs:
                yield from start(job)
                if limits:  # the next picture's pixels would count against the limit too
                    yield from collect(width, budget)
            yield from collect(0, 0)
        finally:
            stop.set()
