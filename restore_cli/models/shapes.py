"""Reading a network's settings off the shapes of its tensors."""

from collections.abc import Mapping

Shapes = Mapping[str, tuple[int, ...]]


def count(shapes: Shapes, prefix: str) -> int:
    """How many numbered children (`prefix.0`, `prefix.1`, ...) there are."""
    start = f"{prefix}."
    return len({key[len(start) :].split(".")[0] for key in shapes if key.startswith(start)})


def expansion_of(shapes: Shapes) -> float:
    """A factor that gives every gated feed-forward its hidden width, `int(width * factor)`."""
    sizes = [shape[:2] for key, shape in shapes.items() if key.endswith("ffn.project_out.weight")]
    return max(hidden / width for width, hidden in sizes) + 1e-9
