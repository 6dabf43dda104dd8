"""Turns a recipe into a trainer: checks it, and finds the network to start from."""

from dataclasses import replace
from pathlib import Path

import torch

from restore_cli import models, tasks
from restore_cli.data import datasets
from restore_cli.data.datasets import Dataset
from restore_cli.engine import choose_device
from restore_cli.errors import UsageError, suggest
from restore_cli.events import Listener
from restore_cli.models.lite.segment import LiteSegmenter
from restore_cli.system import atomic, machine
from restore_cli.training.course import Course
from restore_cli.training.loop import Trainer, state_path
from restore_cli.training.recipe import ARCHITECTURES, PRESETS, Recipe
from restore_cli.training.restoration import Restoration
from restore_cli.training.segmentation import Segmentation
from restore_cli.weights import catalog, checkpoint, loading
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
    task = tasks.find(recipe.task)
    _check_output(recipe, output, overwrite)
    where, resume = choose_device(device), not overwrite and state_path(output).exists()
    torch.manual_seed(recipe.seed)
    sets = (
        [datasets.find(Path(p), masks=True, training=True) for p in recipe.data]
        if task.labels
        else []
    )
    if resume and output.exists():
        model: Checkpoint | None = checkpoint.load(output)  # a preset may have changed since
    else:
        model = _start(recipe, listener, offline)
    model = _segmenter(recipe, model, sets) if task.labels else model or _new_restorer(recipe)
    network = model.network.to(where).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    loading.check_task(task, network, recipe.start)
    if network.in_channels not in (1, 3):
        raise UsageError("A dual-pixel model cannot be trained here: a sample has only one view.")
    machine.keep_freed_memory()
    course: Course
    if isinstance(network, LiteSegmenter):
        encoder = loading.open_encoder(network, listener, offline=offline)
        course = Segmentation(recipe, network, encoder, sets, where)
    else:
        course = Restoration(recipe, network, where)
    return Trainer(recipe, model, course, output, resume=resume)


def _check_output(recipe: Recipe, output: Path, overwrite: bool) -> None:
    if output.suffix != ".safetensors":
        raise UsageError(f"The output {output} must end in .safetensors.")
    if obstacle := atomic.obstacle(output):
        raise UsageError(f"Cannot write {output}: {obstacle}.")
    if recipe.start and Path(recipe.start).resolve() == output.resolve():
        raise UsageError(f"{output} is the file to start from; choose another output.")
    if output.exists() and not overwrite and not state_path(output).exists():
        raise UsageError(f"{output} exists. Pass --overwrite to replace it.")


def _start(recipe: Recipe, listener: Listener, offline: bool) -> Checkpoint | None:
    if not recipe.start:
        return None
    if Path(recipe.start).suffix in (".pth", ".pt", ".safetensors"):
        return checkpoint.load(Path(recipe.start))
    entry = catalog.find(recipe.task, recipe.start)
    if entry.arch == "setr":
        raise UsageError("Only lite can be trained to segment, not SETR.")
    return loading.open_entry(entry, listener, offline=offline)


def _new_restorer(recipe: Recipe) -> Checkpoint:
    known = {"lite": PRESETS[recipe.task][:2], **ARCHITECTURES}
    if recipe.arch not in known:
        raise UsageError(f"There is no architecture '{recipe.arch}'. {suggest(recipe.arch, known)}")
    arch, config = known[recipe.arch]
    return Checkpoint(models.build(arch, config), arch, config)


def _segmenter(recipe: Recipe, start: Checkpoint | None, sets: list[Dataset]) -> Checkpoint:
    """A decoder for the data's classes, with all that fits of `start`."""
    if recipe.arch != "lite" or (start and not isinstance(start.network, LiteSegmenter)):
        raise UsageError("Only lite can be trained to segment.")
    for found in sets:
        if not found.classes:
            raise UsageError(f"{found.folder} needs a classes.txt, with lines such as '1 sky'.")
        if found.classes != sets[0].classes:
            raise UsageError(f"{found.folder} and {sets[0].folder} list different classes.")
    arch, preset = PRESETS[recipe.task][:2]
    classes = [entry._asdict() for entry in sets[0].classes or ()]
    config = {**(start.config if start else preset), "classes": classes}
    network = models.build(arch, config)
    if not start:
        return Checkpoint(network, arch, config)
    names = [[entry["name"] for entry in listed] for listed in (classes, start.config["classes"])]
    dropped = () if names[0] == names[1] else ("coarse.", "fine.")
    state = {k: t for k, t in start.network.state_dict().items() if not k.startswith(dropped)}
    network.load_state_dict(state, strict=False)
    return replace(start, network=network, config=config)
