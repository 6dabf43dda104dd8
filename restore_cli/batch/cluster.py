"""The same batch on a Ray cluster whose machines share their storage."""

import logging
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from restore_cli import settings
from restore_cli.batch.batch import Batch
from restore_cli.batch.handlers import Handler, open_handler
from restore_cli.batch.order import Order
from restore_cli.batch.plan import Job, Outcome
from restore_cli.errors import RestoreError, UsageError, reason
from restore_cli.events import Listener

RETRIES = 3
QUEUED_PER_WORKER = 4
PATIENCE = 5.0
# A cluster that we start listens on loopback and reports nothing. Even then Ray would ask three
# clouds' metadata services where it runs; a proxy of no known kind fails that before any socket.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "http_proxy": "none://none",
    "no_proxy": "",
    "NO_PROXY": "",
}

_handler: Handler | None = None  # a worker's model, kept from one picture to the next


@contextmanager
def connected(address: str) -> Iterator[Any]:
    if address == "local":
        os.environ.update(PRIVATE)
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs an extra package: pip install ray") from None
    try:
        if (
            place := urlsplit(f"//{address.removeprefix('ray://')}")
        ).port:  # Ray would try for minutes
            socket.create_connection((place.hostname, place.port), PATIENCE).close()
        own: Any = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **own)
    except (OSError, ValueError, RuntimeError) as error:
        raise RestoreError(f"Cannot reach a Ray cluster at {address}: {reason(error)}.") from error
    try:
        with redirect_stdout(sys.stderr):  # Ray prints the news of a dead worker
            yield ray
    finally:
        ray.shutdown()


def run(
    address: str,
    order: Order,
    device: str,
    jobs: Iterable[Job],
    on_outcome: Callable[[Outcome], None],
) -> str:
    """Report the outcomes in order; return what they were computed on.

    Ray repeats a picture whose worker dies. Files appear by renaming, so each is there once.
    """
    order = replace(
        order, model={**order.model, "offline": order.model["offline"] or settings.offline()}
    )
    with connected(address) as ray:
        resources = ray.cluster_resources()
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in resources)
        device, kind = ("cuda", "GPU") if on_gpus else ("cpu", "CPU")
        if not (count := int(resources.get(kind, 0))):
            raise UsageError(f"The Ray cluster at {address} has no {kind}.")
        # Without max_calls=0, Ray would end a GPU's worker, and its model, after each picture.
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_retries=RETRIES, max_calls=0)
        work, shared, here = remote(_work), ray.put(order), os.getcwd()
        flying: deque[tuple[Job, Any]] = deque()

        def land_until(length: int) -> None:
            while len(flying) > length:
                job, promise = flying.popleft()
                try:
                    outcome = Outcome.unworked(job) if promise is None else ray.get(promise)
                except ray.exceptions.RayError as error:
                    cause = reason(getattr(error, "cause", None) or error)
                    outcome = Outcome(job, "failed", error=f"its Ray worker failed: {cause}")
                on_outcome(outcome)

        for job in jobs:
            idle = job.skip or job.error
            flying.append((job, None if idle else work.remote(shared, device, here, job)))
            land_until(QUEUED_PER_WORKER * count)
        land_until(0)
    return f"{count} Ray worker{'s' * (count > 1)} ({device})"


def _work(order: Order, device: str, folder: str, job: Job) -> Outcome:
    global _handler
    os.chdir(folder)
    if _handler is None or _handler.order != order:
        _handler = open_handler(order, device, Listener())
    outcomes: list[Outcome] = []
    Batch([_handler], lambda *_: None).run([job], outcomes.append)
    return outcomes[0]
