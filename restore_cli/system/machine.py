"""What this process may really use: memory and cores, within a container's limits."""

import ctypes
import gc
import math
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def free_memory() -> int:
    """Bytes that can still be allocated without swapping or being killed."""
    free = [psutil.virtual_memory().available]
    for controller, limit_file, usage_file, cache_key in (
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        for group in _groups(controller):
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0] != "max":
                stat = _words(group / "memory.stat")
                reclaimable = int(stat[stat.index(cache_key) + 1]) if cache_key in stat else 0
                free.append(int(limit[0]) - int(usage[0]) + reclaimable)
    return max(0, min(free))


def used_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def cpu_quota() -> int:
    """The number of cores that this process may use, within its control groups' quotas."""
    quotas = [_words(group / "cpu.max") for group in _groups("")] + [
        _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    ]
    cores = [math.ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cores])


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed blocks, so that each large temporary does not page-fault anew.

    Blocks of over 32 MiB, such as whole pictures, still go back to the system when freed.
    """
    if glibc := _glibc():
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = glibc.mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)
        mallopt(top_pad, 64 << 20)  # without it a thread's emptied heap is unmapped at once


def release_freed_memory() -> None:
    """Give back to the system what `keep_freed_memory` has kept so far."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


class PeakMemory:
    """Samples this process's resident memory while the block runs."""

    def __enter__(self) -> Self:
        gc.collect()
        release_freed_memory()  # what earlier work has freed does not count
        self.bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self.bytes or not self._done.wait(0.02):
            self.bytes = max(self.bytes, used_memory())


def _glibc() -> ctypes.CDLL | None:
    is_glibc = platform.system() == "Linux" and "CS_GNU_LIBC_VERSION" in os.confstr_names
    return ctypes.CDLL(None) if is_glibc else None


def _groups(controller: str) -> Iterator[Path]:
    """Our control group and its ancestors; the controller is empty for cgroup v2."""
    for line in _words(CGROUP_MEMBERSHIP):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controller / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
