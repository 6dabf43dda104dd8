"""Registers the commands, and turns errors into one line and an exit status."""

import gc
import io
import logging
import os
import signal
import sys
import warnings
from contextlib import suppress
from typing import Annotated, TextIO

import typer

from restore_cli import __version__, tasks
from restore_cli.cli import bench, models, options, restoring, segment, train
from restore_cli.cli.display import emit_json, say, table
from restore_cli.errors import UsageError, debugging, describe

INTERRUPTED = 130

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(invoke_without_command=True)
def restore(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Denoise, deblur, derain, dehaze and segment pictures.

    Try: restore denoise photo.jpg
    """
    if version or context.invoked_subcommand is None:
        print(f"restore {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


for _task in tasks.TASKS.values():
    if not _task.labels:
        app.command(_task.name, help=restoring.help_for(_task))(restoring.command_for(_task))
app.command(help=segment.HELP)(segment.segment)
app.command(cls=bench.Command)(bench.bench)
app.command()(train.train)
app.add_typer(models.app, name="models")


@app.command()
def info(json: options.Json = False) -> None:
    """Show versions, devices, precision and the cache folder."""
    import platform
    from importlib.metadata import version

    import torch

    from restore_cli import api, settings
    from restore_cli.engine import devices
    from restore_cli.system import workers

    lite = api.load("denoise", "lite")
    facts = {
        "restore": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "pillow", "numpy")},
        **{name: devices.describe(torch.device(name)) for name in devices.available()},
        "workers": workers.count(),
        "device": lite.device,
        "native 16-bit types": ", ".join(devices.native_precisions(lite.engine.device)) or "none",
        "precision of denoise/lite": lite.precision,
        "back end of denoise/lite": lite.engine.backend,
        "cache": str(settings.cache_folder()),
        "offline": settings.offline(),
    }
    emit_json(facts) if json else table(("", ""), facts.items(), left=2)


def run(arguments: list[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    try:
        status = app(arguments, prog_name="restore", standalone_mode=False) or 0
        sys.stdout.flush()
    except typer.TyperException as error:
        say(error.format_message())
        return error.exit_code
    except KeyboardInterrupt:
        status = INTERRUPTED
    except Exception as error:
        if debugging():
            raise
        say(describe(error) if _flush(sys.stdout) else f"cannot write stdout: {describe(error)}")
        return 2 if isinstance(error, UsageError) else 1
    if status == INTERRUPTED:
        say("Interrupted.")
    return int(status)


def main() -> None:
    _open_streams()
    for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if not debugging():  # a bad file gets our one line, not each decoder's too
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
    # Importing torch makes a million objects that stay; collecting among them is wasted time.
    gc.set_threshold(200_000)
    try:
        sys.exit(run())
    finally:
        gc.freeze()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            if not _flush(stream):  # Python would try again as it exits, aloud
                with suppress(OSError):
                    stream.close()


def _flush(stream: TextIO) -> bool:
    try:
        stream.flush()
    except OSError:
        return False
    return True


def _open_streams() -> None:
    """A closed stream's number would go to the next file opened, and with it whatever libraries
    print. So it gets a stand-in that fails as it would, or for stderr one that takes anything."""
    for name, flags in (("stdin", os.O_WRONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, flags)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    if isinstance(sys.stdout.buffer, io.RawIOBase):  # PYTHONUNBUFFERED: it ignores short writes
        sys.stdout = os.fdopen(1, "w", 1, sys.stdout.encoding, closefd=False)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
