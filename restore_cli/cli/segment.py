"""`restore segment`"""

from typing import Annotated

from typer import Option

from restore_cli import tasks
from restore_cli.batch.jobs import Settings, Step
from restore_cli.cli import files, options
from restore_cli.cli.files import Batching, Files

TASK = tasks.TASKS["segment"]
HELP = f"""{TASK.summary}

Writes a palette PNG whose values are class indices, and a JSON legend beside it.

Models: {TASK.advice}. The default is {TASK.default}, a download of 1.2 GB.

\b
Examples:
  restore segment photo.jpg -m lite --overlay
  restore segment photos/ --only sky,tree
  restore segment portrait.jpg --only person --cutout"""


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
    names = options.class_names(only, required=cutout)
    step = Step(TASK.name, chosen.model, chosen.weights)
    settings = Settings((step,), views.for_loading(), only=names, cutout=cutout)
    files.run(settings, chosen, batching, running, side_kinds=("overlay",) if overlay else ())
