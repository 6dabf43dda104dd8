"""`denoise`, `deblur`, `derain` and `dehaze`: one command, made once for each task."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from typer import Option

from restore_cli.cli import files, options
from restore_cli.cli.files import Batching, Files
from restore_cli.errors import UsageError
from restore_cli.tasks import Task


def help_for(task: Task) -> str:
    return (
        f"{task.summary}\n\nModels: {task.advice}. The default is {task.default}; "
        f"'best' is {task.best}. 'restore models' lists them all.\n\n\b\nExamples:\n"
        f"  restore {task.name} photo.jpg\n"
        f"  restore {task.name} photos/ -o clean/ -m best --skip-existing\n"
        f"  restore {task.name} - < in.png > out.png"
    )


def command_for(task: Task) -> Callable[..., None]:
    @options.grouped
    def command(
        *,
        chosen: Files,
        strength: Annotated[
            float, Option(metavar="X", help="0 returns the input, 1 the full result.")
        ] = 1.0,
        right: Annotated[
            str | None,
            Option(
                metavar="PATH",
                help="For a dual-pixel model: the right view, or a folder of them.",
                hidden=task.name != "deblur",
            ),
        ] = None,
        compare: Annotated[
            bool, Option("--compare", help="Also write input and result side by side.")
        ] = False,
        crop: Annotated[
            str | None, Option(metavar="X,Y,W,H", help="Restore only this part, as a preview.")
        ] = None,
        batching: Batching,
        running: options.Running,
    ) -> None:
        region = _parse_crop(crop)
        request = replace(
            files.request_for(task, chosen, batching),
            suffix=task.suffix + "_crop" * bool(crop),
            right=right,
            extras=("compare",) * compare,
        )
        order = files.order_for(task, chosen, batching, running, strength=strength)
        files.run(task, request, replace(order, crop=region), batching, running)

    return command


def _parse_crop(text: str | None) -> tuple[int, int, int, int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+,\d+,[1-9]\d*,[1-9]\d*", text.replace(" ", "")):
        raise UsageError(f"--crop takes X,Y,W,H in pixels, such as 100,200,512,512, not '{text}'.")
    x, y, width, height = map(int, text.split(","))
    return x, y, width, height
