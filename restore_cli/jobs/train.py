"""Turns a recipe into a trainer: checks it, and finds the network to start from."""

from pathlib import Path

import torch

from restore_cli import api, atomic, catalog, machine, models, tasks
from restore_cli.engine import choose_device
from restore_cli.errors import UsageError, suggest
from restore_cli.events import Listener
from restore_cli.training.loop import Trainer, state_path
from restore_cli.training.recipe import ARCHITECTURES, PRESETS, Recipe
from restore_cli.weights import checkpoint
from restore_cli.weights.checkpoint import Checkpoint


def prepare(
    recipe: Recipe,
    output: Path,
    listener: Listener,
    *,
    device: str = "auto",
    overwrite: bool = False,
    offline: bool = False,
) -> Trainer:
    """A trainer that continues where an earlier run with this output stopped, if one did."""
    tasks.find(recipe.task)
    if output.suffix != ".safetensors":
        raise UsageError(f"The output {output} must end in .safetensors.")
    if obstacle := atomic.obstacle(output):
        raise UsageError(f"Cannot write {output}: {obstacle}.")
    if recipe.start and Path(recipe.start).resolve() == output.resolve():
        raise UsageError(f"{output} is the file to start from; choose another output.")
    if output.exists() and not overwrite and not state_path(output).exists():
        raise UsageError(f"{output} exists. Pass --overwrite to replace it.")
    where = choose_device(device)
    torch.manual_seed(recipe.seed)
    model = _first_weights(recipe, listener, offline)
    if model.network.in_channels not in (1, 3):
        raise UsageError("A dual-pixel model cannot be trained here: a sample has only one view.")
    machine.keep_freed_memory()
    return Trainer(recipe, model, output, where, resume=not overwrite)


def _first_weights(recipe: Recipe, listener: Listener, offline: bool) -> Checkpoint:
    if recipe.start and Path(recipe.start).suffix in (".pth", ".pt", ".safetensors"):
        return checkpoint.load(Path(recipe.start))
    if recipe.start:
        return api.open_entry(catalog.find(recipe.task, recipe.start), listener, offline=offline)
    known = {"lite": PRESETS[recipe.task][:2], **ARCHITECTURES}
    if recipe.arch not in known:
        raise UsageError(f"There is no architecture '{recipe.arch}'. {suggest(recipe.arch, known)}")
    arch, config = known[recipe.arch]
    return Checkpoint(models.build(arch, config), arch, config)
