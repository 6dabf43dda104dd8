"""Everything that reaches the terminal: tables and JSON on stdout, the rest on stderr."""

import json
import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TextIO

from restore_cli.events import Listener

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FIRST_PLAIN_LINE = 2.0
BETWEEN_PLAIN_LINES = 15.0


def plain(text: object) -> str:
    """A name may hold anything; on a terminal it must stay one line of text."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: object) -> None:
    with suppress(OSError):  # a full log is no reason to stop the work
        print(plain(message), file=sys.stderr, flush=True)


def emit_json(record: Any, file: TextIO | None = None) -> None:
    print(json.dumps(record, allow_nan=False), file=file, flush=True)


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, stderr: bool = False
) -> None:
    """The first `left` columns hold words; the others, numbers."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=any(header))
    for index, title in enumerate(header):
        grid.add_column(
            Text(plain(title)), justify="left" if index < left else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text("-" if cell is None else plain(cell)) for cell in row))
    file = sys.stderr if stderr else sys.stdout
    Console(file=file, width=None if file.isatty() else 1000).print(grid)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Display(Listener):
    """A progress bar on a terminal, an occasional plain line elsewhere, or only messages."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._lock = threading.RLock()
        self._bar: tuple[Progress, TaskID] | None = None
        self._label: str | None = None
        self._since = (0.0, 0.0)
        self._next_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def note(self, message: str) -> None:
        with self._lock:
            say(message)  # while there is a bar, rich puts stderr's lines above it

    def status(self, message: str) -> None:
        if not self.quiet:
            self.note(message)

    def download(self, name: str, done: int, total: int | None) -> None:
        size = f"{done / 1e6:.0f}" + (f" of {total / 1e6:.0f}" if total else "")
        self.progress(f"Downloading {name}", done / total if total else 0, f"{size} MB")

    def progress(self, label: str, done: float, detail: str) -> None:
        """`done` is a share of the whole. The time left comes from the pace under this label."""
        if self.quiet:
            return
        with self._lock:
            now = time.monotonic()
            if label != self._label:
                self._label, self._since = label, (now, done)
                self._next_line = now + FIRST_PLAIN_LINE
            elapsed, gained = now - self._since[0], done - self._since[1]
            if gained > 0 and elapsed > 0.3:
                detail += f", about {duration(elapsed / gained * (1 - done))} left"
            if sys.stderr.isatty():
                bar, task = self._bar = self._bar or _start_bar()
                bar.update(task, description=plain(label), completed=done, detail=plain(detail))
            elif now >= self._next_line:
                self._next_line = now + BETWEEN_PLAIN_LINES
                say(f"{label}: {done:.0%}, {detail}")

    def clear(self) -> None:
        with self._lock:
            if self._bar:
                self._bar[0].stop()
            self._bar = self._label = None


def _start_bar() -> "tuple[Progress, TaskID]":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=5,
    )
    bar.start()
    return bar, bar.add_task("", total=1, detail="")
