"""Makes the next steps' samples while the present step runs."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor

import cv2

from restore_cli.training.samples import Sample, Samples

IDLE_SECONDS = 60  # after which a process ends, also one whose parent was killed

_adopted: list[Samples] = []


class Prefetcher:
    """One thread keeps up with a CPU. A GPU needs `processes`, which do not share Python's lock."""

    def __init__(self, samples: Samples, processes: int = 0) -> None:
        self.depth = 2 * processes or 1
        self.pending: dict[tuple[int, int, int], Future[list[Sample]]] = {}
        self.pool: Executor
        if processes:
            from loky import ProcessPoolExecutor

            self.make, given = _batch, (samples, processes)
            self.pool = ProcessPoolExecutor(
                processes, timeout=IDLE_SECONDS, initializer=_adopt, initargs=given
            )
        else:
            self.make, self.pool = samples.batch, ThreadPoolExecutor(1)

    def batch(self, step: int, side: int, size: int) -> list[Sample]:
        """The same as `Samples.batch`."""
        keys = [(step + ahead, side, size) for ahead in range(1 + self.depth)]
        self.pending = {
            key: self.pending.get(key) or self.pool.submit(self.make, *key) for key in keys
        }
        return self.pending.pop(keys[0]).result()


def _adopt(samples: Samples, processes: int) -> None:
    cv2.setNumThreads(1)
    samples.cache_size //= processes
    _adopted.append(samples)


def _batch(step: int, side: int, size: int) -> list[Sample]:
    return _adopted[0].batch(step, side, size)
