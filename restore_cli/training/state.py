"""The file beside the output from which a stopped run continues."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from restore_cli.errors import CheckpointError, UsageError, reason
from restore_cli.training.recipe import Recipe

State = dict[str, Any]


def path_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


@contextmanager
def reading(output: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch reports damage in half a dozen ways
        kept = f", or train on --from {output} into another file" if output.exists() else ""
        raise CheckpointError(
            f"Cannot resume from {path_of(output)}: {reason(error).split('. ')[0].rstrip(':')}. "
            f"Start anew with --overwrite{kept}."
        ) from error


def load(output: Path, recipe: Recipe) -> tuple[State, Recipe]:
    """The state, and `recipe` with the stopped run's optimizer and budget unless it names any."""
    path = path_of(output)
    with reading(output):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch checks no sums
                raise ValueError("it is damaged")
        state = torch.load(path, map_location="cpu", weights_only=True)
        stopped, status = Recipe(**state["recipe"]), state["status"]
        recipe = replace(recipe, optimizer=recipe.optimizer or stopped.optimizer)
        if not (recipe.steps or recipe.minutes):
            recipe = replace(recipe, steps=stopped.steps, minutes=stopped.minutes)
        spent = recipe.spent(status["step"], status["seconds"])
    before = asdict(replace(stopped, steps=recipe.steps, minutes=recipe.minutes))
    if changed := [key for key, now in asdict(recipe).items() if before[key] != now]:
        raise UsageError(
            f"{path} belongs to a run with another {' and '.join(changed)}. "
            "Repeat that run's command to resume it, or start anew with --overwrite."
        )
    if spent >= 1 > status["done"]:
        raise UsageError(
            f"{path} is at step {status['step']}, after {status['seconds'] / 60:.1f} minutes. "
            "Give a larger budget to resume it, or start anew with --overwrite."
        )
    status["done"] = spent
    if "optimizer" in state:  # written by 0.2.0
        state |= {"optimizers": [state["optimizer"]], "average": state.get("network")}
    return state, recipe
