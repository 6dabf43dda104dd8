"""`restore models`, which never imports torch."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from restore_cli import tasks
from restore_cli.cli import options
from restore_cli.cli.display import Display, emit_json, plain, say, table
from restore_cli.errors import CheckpointError, DownloadError, UsageError, suggest

if TYPE_CHECKING:
    from restore_cli.weights.catalog import Entry

app = typer.Typer(help="List, download, verify and remove models.", rich_markup_mode=None)

Names = Annotated[
    list[str] | None,
    Argument(
        metavar="MODEL...",
        help="TASK/NAME, TASK NAME, or a name that only one task has.",
        autocompletion=options.full_names,
    ),
]
Everything = Annotated[bool, Option("--all", help="Every published model: about 15 GB.")]


@app.callback(invoke_without_command=True)
def models(context: typer.Context, json: options.Json = False) -> None:
    if context.invoked_subcommand is None:
        list_models(None, json)


@app.command("list")
def list_models(
    task: Annotated[str | None, Argument(metavar="TASK", help="Only this task's.")] = None,
    json: options.Json = False,
) -> None:
    """List the models."""
    from restore_cli.weights import catalog

    order = [tasks.find(task).name] if task else list(tasks.TASKS)
    entries = [entry for name in order for entry in catalog.entries() if entry.task == name]
    if json:
        for entry in entries:
            emit_json(_record(entry))
        return
    rows = (
        (
            e.task,
            f"{e.name} (default)" if e.is_default else e.name,
            _size(e),
            "built in" if e.builtin else "yes" if e.path.exists() else "no",
            e.score,
            re.sub(";.*", "*", e.licence),
        )
        for e in entries
    )
    table(("Task", "Model", "Size", "Cached", "Published score", "Licence"), rows, left=6)
    print(
        "\n* Has further terms. 'restore models info TASK/MODEL' gives them, and each model's use."
    )


@app.command()
def info(names: Names = None, json: options.Json = False) -> None:
    """Show a model's use, sources, hash and scores."""
    from restore_cli.weights import sources, store

    for entry in _resolve(names, shared_names=True):
        if json:
            emit_json(_record(entry))
            continue
        rows = [
            ("Model", f"{entry} (default)" if entry.is_default else str(entry)),
            ("For", entry.about),
            ("Architecture", entry.arch),
            ("Licence", entry.licence),
            ("Size", _size(entry)),
            ("File", f"{entry.path}" + ("" if entry.path.exists() else " (not downloaded)")),
        ]
        if entry.needs:
            rows.append(("Also needs", f"{entry.task}/{entry.needs}"))
        if not entry.builtin:
            known = entry.sources and store.expected_sha256(entry, entry.sources[0])
            partly = f"starts with {known}" if known else "unknown"
            rows.append(
                ("SHA-256", entry.sha256 or f"{partly}; the first download's is remembered")
            )
        rows += [("Published", str(score)) for score in entry.scores]
        for source in entry.sources:
            kind = "Source" if source in store.trusted(entry) else "Unverified mirror, not used"
            rows.append((kind, sources.address(source, entry.file)))
        table(("", ""), [*rows, ("", "")], left=2)


@app.command()
def download(
    names: Names = None,
    all: Everything = False,
    offline: options.Offline = False,
    quiet: options.Quiet = False,
) -> None:
    """Fetch models ahead of their first use."""
    from restore_cli.weights import catalog, store

    def fetch(entry: "Entry") -> str:
        with Display(quiet=quiet) as display:
            if entry.needs:
                store.fetch(catalog.find(entry.task, entry.needs), display, offline=offline)
            return str(store.fetch(entry, display, offline=offline))

    _each(_published() if all else _resolve(names), fetch)


@app.command()
def verify(names: Names = None) -> None:
    """Check the hashes of the named models, or of every download."""
    from restore_cli.weights import store

    def check(entry: "Entry") -> str:
        if not entry.path.exists():
            raise CheckpointError(f"{entry} is not downloaded.")
        return store.verify(entry)

    entries = _resolve(names) if names else [e for e in _published() if e.path.exists()]
    if not entries:
        say("Nothing has been downloaded.")
    _each(entries, check)


@app.command()
def remove(names: Names = None, all: Everything = False) -> None:
    """Delete downloads."""
    from restore_cli.weights import store

    entries = _published() if all else _resolve(names)
    _each(entries, lambda entry: "removed" if store.remove(entry) else "was not downloaded")


def _each(entries: "list[Entry]", action: "Callable[[Entry], str]") -> None:
    failed = False
    for entry in entries:
        try:
            print(plain(f"{entry}: {action(entry)}"))
        except (CheckpointError, DownloadError) as error:
            say(error)
            failed = True
    raise typer.Exit(int(failed))


def _published() -> "list[Entry]":
    from restore_cli.weights import catalog

    return [entry for entry in catalog.entries() if entry.sources]


def _resolve(words: list[str] | None, *, shared_names: bool = False) -> "list[Entry]":
    from restore_cli.weights import catalog

    if not words:
        raise UsageError("Name a model, such as denoise/restormer. 'restore models' lists them.")
    if words[0] in tasks.TASKS:
        return [
            catalog.find(words[0], name) for name in words[1:] or [tasks.TASKS[words[0]].default]
        ]
    found, everything = [], catalog.entries()
    for word in words:
        task, _, name = word.rpartition("/")
        matches = [catalog.find(task, name)] if task else [e for e in everything if e.name == name]
        if not matches:
            known = dict.fromkeys(entry.name for entry in everything)
            raise UsageError(f"There is no model '{name}'. {suggest(name, known)}")
        if len(matches) > 1 and not shared_names:
            raise UsageError(
                f"Several tasks have a '{name}': say {' or '.join(map(str, matches))}."
            )
        found += matches
    return found


def _bytes(entry: "Entry") -> int | None:
    return entry.path.stat().st_size if entry.path.exists() else entry.size or entry.rough_size


def _size(entry: "Entry") -> str | None:
    return f"{size / 1e6:.0f} MB" if (size := _bytes(entry)) else None


def _record(entry: "Entry") -> dict[str, Any]:
    from msgspec import to_builtins

    record = to_builtins(entry, enc_hook=str)
    del record["folder"], record["rough_size"]
    return record | {
        "default": entry.is_default,
        "size": _bytes(entry),
        "cached": entry.path.exists(),
        "path": str(entry.path),
        "score": to_builtins(entry.score),
    }
