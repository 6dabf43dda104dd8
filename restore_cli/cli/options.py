"""Each option that several commands share, once."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from restore_cli import tasks
from restore_cli.errors import UsageError

PAPERS_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass, whose fields typer then sees as options of their own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for name in own for p in (fields[name].values() if name in groups else [own[name]])]

    @wraps(command)
    def spread(**given: Any) -> None:
        built = {
            name: group(**{field: given.pop(field) for field in fields[name]})
            for name, group in groups.items()
        }
        command(**given, **built)

    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in flat}
    return spread


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    from restore_cli.weights import catalog

    # While an option's value is being completed, the task before it may be left unparsed.
    task = context.params.get("task") or next(iter(context.args), context.info_name)
    names = [
        entry.name for entry in catalog.entries() if entry.task == task and not entry.is_encoder
    ]
    return [name for name in (*names, "best") if name.startswith(incomplete)]


def full_names(incomplete: str) -> list[str]:
    from restore_cli.weights import catalog

    return [str(entry) for entry in catalog.entries() if str(entry).startswith(incomplete)]


def model_option(help: str) -> typer.models.OptionInfo:
    return Option("--model", "-m", metavar="NAME", help=help, autocompletion=model_names)


def class_names(given: list[str] | None, *, required: bool) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip() for text in given or () for name in text.split(","))))
    if (required or given) and not names:
        raise UsageError("Name the classes, such as --only sky,tree.")
    return names


TaskName = Annotated[
    str,
    Argument(metavar="TASK", help=", ".join(tasks.TASKS), autocompletion=lambda: [*tasks.TASKS]),
]
Offline = Annotated[bool, Option("--offline", help="Never use the network.")]
Json = Annotated[bool, Option("--json", help="Print JSON lines on stdout.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]


@dataclass(frozen=True)
class Running:
    tile: Annotated[
        int | None,
        Option(metavar="N", help="Largest tile side; 0 runs the whole picture. Default: planned."),
    ] = None
    overlap: Annotated[
        int | None, Option(metavar="N", help="Least overlap of tiles. Default: the model's.")
    ] = None
    device: Annotated[
        str,
        Option(metavar="NAME", help="auto, cpu, cuda[:N] or mps; for files, also cuda:0,cuda:1."),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        Option(help="auto takes 16 bits where they are native and within 50 dB of fp32."),
    ] = "auto"
    max_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Such as 2G: for each GPU, or on the CPU for the process."),
    ] = None
    offline: Offline = False
    json: Json = False
    quiet: Quiet = False

    def for_loading(self) -> dict[str, Any]:
        """The arguments of `api.load`, less the device."""
        same = {name: getattr(self, name) for name in ("tile", "overlap", "precision", "offline")}
        return same | {"max_memory": None if self.max_memory is None else _bytes(self.max_memory)}


@dataclass(frozen=True)
class Views:
    multi_scale: Annotated[
        bool, Option("--multi-scale", help="Segment at six sizes and average; 9 times the work.")
    ] = False
    flip: Annotated[bool, Option("--flip", help="Segment the mirror image too.")] = False

    def for_loading(self) -> dict[str, Any]:
        return {"scales": PAPERS_SCALES if self.multi_scale else (1.0,), "flip": self.flip}


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(I?)B?", text.upper())
    if not match or not float(match[1]):
        raise UsageError(f"--max-memory takes a size such as 1500M or 2G, not '{text}'.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2])))
