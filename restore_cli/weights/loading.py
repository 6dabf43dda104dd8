"""A task and a model's name or file -> its network, complete with any encoder that it borrows."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from restore_cli.errors import CheckpointError, DownloadError, UsageError
from restore_cli.events import Listener
from restore_cli.models.base import Network
from restore_cli.tasks import Task
from restore_cli.weights import catalog, checkpoint, foreign, store
from restore_cli.weights.catalog import Entry
from restore_cli.weights.checkpoint import Checkpoint


class Found(NamedTuple):
    network: Network
    path: Path
    entry: Entry | None = None


def find(
    task: Task, model: str | None, weights: Path | None, listener: Listener, *, offline: bool
) -> Found:
    """With neither a name nor a file: the default, or `lite` if that cannot be downloaded."""

    def complete(loaded: Checkpoint, path: Path, entry: Entry | None = None) -> Found:
        check_task(task, loaded.network, entry.name if entry else path)
        if loaded.network.encoder_name:
            loaded.network.attach_encoder(open_encoder(loaded.network, listener, offline=offline))
        return Found(loaded.network, path, entry)

    def named(name: str | None) -> Found:
        entry = catalog.find(task.name, name)
        return complete(open_entry(entry, listener, offline=offline), entry.path, entry)

    if model and weights:
        raise UsageError("Give a model's name or a weights file, not both.")
    if weights:
        return complete(checkpoint.load(weights), weights)
    try:
        return named(model)
    except DownloadError as error:
        if model:
            raise
        try:
            found = named("lite")
        except DownloadError as second:
            raise DownloadError(f"{error}; or, for lite: {second}") from second
        listener.note(f"Using lite instead. {error}")
        return found


def open_entry(entry: Entry, listener: Listener, *, offline: bool) -> Checkpoint:
    if entry.arch == foreign.ARCH and not foreign.is_installed():
        raise CheckpointError(f"{entry} needs another package: {foreign.INSTALL}")
    read = partial(checkpoint.load, arch=entry.arch, config=entry.config)
    path = store.fetch(entry, listener, offline=offline, check=read)
    try:
        return read(path, mapped=entry.builtin or not entry.folder)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{store.advice(entry)}") from error


def open_encoder(network: Network, listener: Listener, *, offline: bool) -> Network:
    return open_entry(
        catalog.find("segment", network.encoder_name), listener, offline=offline
    ).network


def check_task(task: Task, network: Network, name: object) -> None:
    if network.is_encoder:
        raise UsageError(f"{name} is only an encoder. The segment model that uses it is lite.")
    if bool(network.classes) != task.labels:
        kind = "restores pictures" if task.labels else "segments pictures"
        raise UsageError(f"{name} {kind}; it cannot {task.name} them.")
