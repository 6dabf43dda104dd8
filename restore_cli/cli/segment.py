"""`restore segment`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from restore_cli import formats, tasks
from restore_cli.batch.plan import STREAM
from restore_cli.cli import files, options
from restore_cli.cli.files import Batching, Files
from restore_cli.errors import UsageError

TASK = tasks.TASKS["segment"]
HELP = f"""{TASK.summary}

Writes a palette PNG whose values are class indices, and a JSON legend beside it.

Models: {TASK.advice}. The default is {TASK.default}, a download of 1.2 GB.

\b
Examples:
  restore segment street.jpg -m lite --overlay
  restore segment photos/ --only sky,tree
  restore segment portrait.jpg --only person --cutout"""
WITH_ALPHA = ("PNG", "TIFF", "WEBP", "AVIF", "HEIF")


@options.grouped
def segment(
    *,
    chosen: Files,
    overlay: Annotated[
        bool, Option("--overlay", help="Also write the picture tinted by class, with a key.")
    ] = False,
    only: Annotated[
        list[str] | None,
        Option(metavar="CLASS,...", help="Write a black and white mask of these classes."),
    ] = None,
    cutout: Annotated[
        bool, Option("--cutout", help="With --only: write the picture, transparent elsewhere.")
    ] = False,
    views: options.Views,
    batching: Batching,
    running: options.Running,
) -> None:
    names = tuple(filter(None, (name.strip() for text in only or () for name in text.split(","))))
    if (cutout or only) and not names:
        raise UsageError("Name the classes to keep, such as --only sky,tree.")
    extension = Path(chosen.output or "").suffix.lower()
    wanted = batching.format or (extension if extension in formats.WRITABLE else "png")
    if formats.format_of(wanted) not in (WITH_ALPHA if cutout else ("PNG",)):
        raise UsageError(
            f"A cut-out needs transparency, which {formats.format_of(wanted)} lacks; use PNG."
            if cutout
            else "A mask is a PNG file. For a picture, add --overlay, or --only with --cutout."
        )
    batching = replace(batching, format=wanted)
    request = files.request_for(TASK, chosen, batching)
    streams = chosen.output == STREAM or (chosen.inputs == [STREAM] and not chosen.output)
    extras = ("legend",) * (not streams) + ("overlay",) * overlay
    request = replace(request, extras=extras, keep_apart=True)
    order = files.order_for(TASK, chosen, batching, running, **views.for_loading())
    files.run(TASK, request, replace(order, only=names, cutout=cutout), batching, running)
