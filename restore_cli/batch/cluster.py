"""The same batch on a Ray cluster whose machines share their storage."""

import logging
import os
import socket
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from restore_cli import settings as environment
from restore_cli.batch import local
from restore_cli.batch.jobs import Job, Outcome, Settings
from restore_cli.batch.processor import Processor
from restore_cli.errors import RestoreError, UsageError, reason
from restore_cli.events import Listener
from restore_cli.system.atomic import Gate

RETRIES = 3
QUEUED_PER_WORKER = 4
CONNECT_SECONDS = 5.0
# A cluster that we start listens on loopback and reports nothing. Even then Ray would ask three
# clouds' metadata services where it runs; a proxy of no known kind fails that before any socket.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "http_proxy": "none://none",
    "no_proxy": "",
    "NO_PROXY": "",
}

_processor: Processor | None = None  # a worker's models, kept from one picture to the next


class Shell(NamedTuple):
    """What the workers of a cluster that was already running would not inherit."""

    folder: str
    umask: int
    variables: dict[str, str]

    @classmethod
    def here(cls) -> Self:
        os.umask(umask := os.umask(0o077))
        paths = filter(os.environ.get, ("RESTORE_CACHE", "RESTORE_CATALOG"))
        variables = {name: os.path.expanduser(os.environ[name]) for name in paths}
        if environment.offline():
            variables["RESTORE_OFFLINE"] = "1"
        return cls(os.getcwd(), umask, variables)

    def enter(self) -> None:
        os.chdir(self.folder)
        os.umask(self.umask)
        os.environ.update(self.variables)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    if address == "local":
        os.environ.update(PRIVATE)
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs an extra package: pip install ray") from None
    try:
        place = urlsplit(f"//{address.removeprefix('ray://')}")
        if place.port:  # Ray would try for minutes
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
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
    address: str, settings: Settings, device: str, jobs: Iterable[Job]
) -> Generator[Outcome, None, None]:
    """One outcome for each job, in order. Ray repeats a picture whose worker dies."""
    with connected(address) as ray:
        resources = ray.cluster_resources()
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in resources)
        device, kind = ("cuda", "GPU") if on_gpus else ("cpu", "CPU")
        if not (count := int(resources.get(kind, 0))):
            raise UsageError(f"The Ray cluster at {address} has no {kind}.")
        # Without max_calls=0, Ray would end a GPU's worker, and its model, after each picture.
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_retries=RETRIES, max_calls=0)
        work, shared = remote(_work), (ray.put(Shell.here()), ray.put(settings), device)
        pending: deque[tuple[Job, Any]] = deque()

        def collect(leaving: int) -> Iterator[Outcome]:
            while len(pending) > leaving:
                job, future = pending.popleft()
                while future and not ray.wait([future], timeout=local.WAKE_SECONDS)[0]:
                    pass
                try:
                    yield ray.get(future) if future else job.as_planned()
                except ray.exceptions.RayError as error:
                    cause = reason(getattr(error, "cause", None) or error)
                    yield Outcome(job, "failed", f"its Ray worker failed: {cause}")

        for job in jobs:
            pending.append((job, work.remote(*shared, job) if job.status == "planned" else None))
            yield from collect(QUEUED_PER_WORKER * count)
        yield from collect(0)


def _work(shell: Shell, settings: Settings, device: str, job: Job) -> Outcome:
    global _processor
    shell.enter()
    if _processor is None or _processor.settings != settings:
        _processor = Processor.load(settings, device, Listener())
    (outcome,) = local.run([_processor], [job], Gate(job.sources, overwrite=settings.overwrite))
    return outcome
