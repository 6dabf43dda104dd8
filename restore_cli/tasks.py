"""One row per task."""

from typing import NamedTuple

from restore_cli.errors import UsageError, suggest


class Task(NamedTuple):
    name: str
    suffix: str
    summary: str
    default: str
    best: str
    advice: str
    """Which model suits which damage: shown in the help, and when a run changes almost nothing."""
    needs_scene: bool = False
    """Whether the damage is judged from the whole picture, so that tiles need a global view."""
    labels: bool = False
    """Whether the result is a class for each pixel instead of a picture."""
    strongest: float = 1
    """The largest strength that it takes."""


TASKS = {
    task.name: task
    for task in (
        Task(
            "denoise",
            "denoised",
            "Remove noise.",
            default="lite",
            best="restormer",
            advice="lite takes any noise, and lite-open that of phones and JPEG too; "
            "restormer and uformer take real camera noise only; "
            "restormer-gaussian takes synthetic Gaussian noise",
            strongest=2,
        ),
        Task(
            "deblur",
            "deblurred",
            "Remove motion blur or defocus.",
            default="restormer",
            best="restormer",
            advice="restormer and uformer take motion blur and camera shake; "
            "restormer-defocus takes missed focus; lite takes straight shake and slight defocus",
        ),
        Task(
            "derain",
            "derained",
            "Remove rain streaks.",
            default="lite",
            best="restormer",
            advice="lite takes light and moderate streaks; restormer takes heavy ones too; "
            "no model takes drops on the lens",
        ),
        Task(
            "dehaze",
            "dehazed",
            "Remove haze.",
            default="lite",
            best="taylorformer",
            advice="lite and taylorformer take outdoor haze; taylorformer-indoor takes indoor "
            "haze; taylorformer-dense takes thick fog",
            needs_scene=True,
        ),
        Task(
            "segment",
            "segmented",
            "Label each pixel with what it shows.",
            default="setr",
            best="setr",
            advice="setr knows 150 kinds of thing, indoors and out; lite is quick and knows 20 of "
            "them; lite-street, setr-cityscapes and setr-pascal-context have classes of their own",
            labels=True,
        ),
    )
}


def find(name: str) -> Task:
    if name not in TASKS:
        raise UsageError(f"There is no task '{name}'. {suggest(name, TASKS)}")
    return TASKS[name]
