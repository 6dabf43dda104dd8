"""`denoise`, `deblur`, `derain` and `dehaze`: one command, made once for each task."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from restore_cli import tasks
from restore_cli.batch.jobs import Parts, Settings, Step
from restore_cli.cli import files, options
from restore_cli.cli.files import Batching, Files
from restore_cli.errors import UsageError
from restore_cli.tasks import Task


def help_for(task: Task) -> str:
    other = "dehaze" if task.name == "denoise" else "denoise"
    return (
        f"{task.summary}\n\nModels: {task.advice}. The default is {task.default}; "
        f"'best' is {task.best}. 'restore models' lists them all.\n\n\b\nExamples:\n"
        f"  restore {task.name} photo.jpg\n"
        f"  restore {task.name} photos/ -o clean/ -m best --skip-existing\n"
        f"  restore {task.name} photo.jpg --then {other}\n"
        f"  restore {task.name} photo.jpg --except person\n"
        f"  restore {task.name} - < in.png > out.png"
    )


def command_for(task: Task) -> Callable[..., None]:
    @options.grouped
    def command(
        *,
        chosen: Files,
        then: Annotated[
            list[str] | None,
            Option(
                metavar="TASK[:MODEL]",
                help="A further step in the same pass; may be repeated.",
                autocompletion=lambda: [*tasks.TASKS],
            ),
        ] = None,
        strength: Annotated[
            float,
            Option(
                metavar="X", help="0 returns the input, 1 the full result; denoise goes up to 2."
            ),
        ] = 1.0,
        only: Annotated[
            list[str] | None,
            Option(metavar="CLASS,...", help="Restore only these parts, such as sky,person."),
        ] = None,
        excepted: Annotated[
            list[str] | None,
            Option("--except", metavar="CLASS,...", help="Restore all but these parts."),
        ] = None,
        segmenter: Annotated[
            str | None,
            Option(metavar="NAME|FILE", help="The model that finds those parts. Default: lite."),
        ] = None,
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
        steps = Step(task.name, chosen.model, chosen.weights), *map(_parse_step, then or ())
        if any(tasks.find(step.task).labels for step in steps[:-1]):
            raise UsageError("segment makes a mask, so it must be the last step.")
        if only and excepted:
            raise UsageError("Give --only or --except, not both.")
        names = options.class_names(only or excepted, required=segmenter is not None)
        finder = _parse_step(f"segment:{segmenter or 'lite'}")
        parts = Parts(names, bool(excepted), finder) if names else None
        settings = Settings(steps, strength=strength, crop=_parse_crop(crop), parts=parts)
        side_kinds = ("compare",) if compare else ()
        files.run(settings, chosen, batching, running, right=right, side_kinds=side_kinds)

    return command


def _parse_step(text: str) -> Step:
    task, _, model = text.partition(":")
    if model.endswith((".pth", ".pt", ".safetensors")):
        return Step(task, weights=Path(model))
    return Step(task, model or None)


def _parse_crop(text: str | None) -> tuple[int, int, int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(",".join([r" *(\d{1,9}) *"] * 4), text):
        x, y, width, height = map(int, match.groups())
        if width and height:
            return x, y, width, height
    raise UsageError(f"--crop takes X,Y,W,H in pixels, such as 100,200,512,512, not '{text}'.")
