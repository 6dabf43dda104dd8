"""One single-threaded torch worker per core.

Torch's own threads meet at a barrier after every operation, so one busy neighbouring process
slows them all tenfold. These workers take whole pieces of work from a queue instead, and a
worker that loses its core only takes fewer pieces.
"""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from restore_cli.system import machine

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Context(threading.local):
    share = 0  # the workers that this thread's piece of work may use; 0 outside the pool
    stops: tuple[threading.Event, ...] = ()


_context = _Context()
_starting = threading.Lock()


@cache
def count() -> int:
    """How many workers there are: torch's thread count, within the container's CPU quota."""
    return min(torch.get_num_threads(), machine.cpu_quota())


def share() -> int:
    """Into how many pieces the current work should be cut to keep its workers busy."""
    return _context.share or count()


def is_inside() -> bool:
    return _context.share > 0


def check_stop() -> None:
    """For long work between two calls of `run`."""
    if any(event.is_set() for event in _context.stops):
        raise CancelledError


def _use_threads(number: int) -> None:
    torch.get_num_threads()  # a thread's first call would undo the setting below
    torch.set_num_threads(number)


@cache
def _threaded() -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(1, thread_name_prefix="restore-threaded")
    pool.submit(_use_threads, count())
    return pool


def run_threaded(function: Callable[[], Result]) -> Result:
    """For work that cannot be cut into pieces: on torch's own threads, if cores would be idle."""
    if not is_inside() or share() == 1:
        return function()
    stops, inference = _context.stops, torch.is_inference_mode_enabled()

    def call() -> Result:
        _context.stops = stops
        with torch.inference_mode(inference):
            return function()

    return _threaded().submit(call).result()


@cache
def _pool() -> ThreadPoolExecutor:
    callers_threads, size = torch.get_num_threads(), count()
    together = threading.Barrier(size)

    def become_single_threaded(_: int) -> None:
        _use_threads(1)
        together.wait()

    pool = ThreadPoolExecutor(size, thread_name_prefix="restore-worker")
    list(pool.map(become_single_threaded, range(size)))
    torch.set_num_threads(callers_threads)  # threads started later inherit the latest setting
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_threaded.cache_clear)


@contextmanager
def stopping_on(stop: threading.Event) -> Iterator[None]:
    """Calls of `run` in this block raise `CancelledError` soon after `stop` is set."""
    outer, _context.stops = _context.stops, (*_context.stops, stop)
    try:
        yield
    finally:
        _context.stops = outer


def _call_if_alive(work: Callable[[], Callable[[], None] | None]) -> None:
    if function := work():
        function()


def run(
    function: Callable[[Item], Result], items: Sequence[Item], *, at_once: int | None = None
) -> list[Result]:
    """`[function(item) for item in items]` on the workers, in the caller's autograd mode.

    Calls may nest: a worker works through its own items while idle ones help. An error or
    Ctrl-C stops every nested call at its next item.
    """
    with _starting:
        pool = _pool()
    queue, results = deque(enumerate(items)), {}
    errors: list[BaseException] = []
    stop = threading.Event()
    stops = (*_context.stops, stop)
    width = max(1, min(len(items), at_once or count(), count()))
    inner_share = math.ceil(share() / width)
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def drain() -> None:
        outer = _context.share, _context.stops
        _context.share, _context.stops = inner_share, stops
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                while not any(event.is_set() for event in stops):
                    try:
                        index, item = queue.popleft()
                    except IndexError:
                        break
                    results[index] = function(item)
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            _context.share, _context.stops = outer

    inside = is_inside()
    # A cancelled helper stays in the pool's queue until a worker is free, which may be minutes
    # later. It must not keep this call's tensors alive until then.
    work = weakref.ref(drain)
    helpers = [pool.submit(_call_if_alive, work) for _ in range(width - inside)]
    try:
        if inside:
            drain()
            helpers = [helper for helper in helpers if not helper.cancel()]
        while wait(helpers, timeout=0.2).not_done:  # on Windows an endless wait ignores Ctrl-C
            pass
    finally:
        stop.set()
    if errors:
        raise errors[0]
    if len(results) < len(items):
        raise CancelledError
    return [results[index] for index in range(len(items))]
