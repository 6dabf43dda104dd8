"""Each option that several commands share, once."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from restore_cli import tasks


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    from restore_cli import catalog

    task = context.params.get("task") or context.info_name
    names = [entry.name for entry in catalog.entries() if entry.task == task]
    return [name for name in (*names, "best") if name.startswith(incomplete)]


def model_option(help: str) -> typer.models.OptionInfo:
    return Option("--model", "-m", metavar="NAME", help=help, autocompletion=model_names)


TaskName = Annotated[
    str,
    Argument(metavar="TASK", help=", ".join(tasks.TASKS), autocompletion=lambda: [*tasks.TASKS]),
]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="A checkpoint on disk (.pth, .pt, .safetensors) to run instead."),
]
Tile = Annotated[
    int | None,
    Option(metavar="N", help="Largest tile side; 0 runs the whole picture. Default: planned."),
]
Overlap = Annotated[
    int | None, Option(metavar="N", help="Least overlap of tiles. Default: the model's.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda[:N] or mps.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    Option(help="auto takes 16 bits where they are native and within 50 dB of fp32."),
]
Offline = Annotated[bool, Option("--offline", help="Never use the network.")]
Json = Annotated[bool, Option("--json", help="Print JSON lines on stdout.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
