"""Turns a recipe into a trainer: checks it, and finds the network to start from."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from restore_cli import models, tasks
from restore_cli.data.datasets import Dataset
from restore_cli.engine import choose_device, devices
from restore_cli.errors import CompileError, RestoreError, UsageError, suggest
from restore_cli.events import Listener
from restore_cli.kernels import library, target
from restore_cli.kernels.layers.training import for_training
from restore_cli.masks.classes import numbering_of, split_partial
from restore_cli.models.base import Network
from restore_cli.models.lite.segment import LiteSegmenter
from restore_cli.system import atomic, machine
from restore_cli.training import splits, state
from restore_cli.training.loop import Trainer
from restore_cli.training.objective import Objective
from restore_cli.training.recipe import ARCHITECTURES, DEFAULT_STEPS, PRESETS, Recipe
from restore_cli.training.restoration import RestorationObjective
from restore_cli.training.segmentation import SegmentationObjective
from restore_cli.weights import catalog, checkpoint, foreign, loading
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
    task, where = tasks.find(recipe.task), choose_device(device, listener)
    if output.suffix != ".safetensors":
        raise UsageError(f"The output {output} must end in .safetensors.")
    resume = not overwrite and state.path_of(output).exists()
    start_file = recipe.start
    with suppress(UsageError):  # then it is no model's name
        start_file = start_file and str(catalog.find(recipe.task, start_file).path)
    gate = atomic.Gate(filter(None, [start_file]), overwrite=overwrite or resume)
    gate.check(output, state.path_of(output))
    if resume:
        saved, recipe = state.load(output, recipe)
    found = splits.find(recipe)
    for dataset in found.datasets:
        gate.protect(dataset.files)
        for note in dataset.notes:
            listener.note(note)

    def initial(start: Checkpoint | None) -> Checkpoint:
        torch.manual_seed(recipe.seed)
        if start and start.arch == foreign.ARCH:
            raise UsageError(f"{recipe.start} runs through spandrel, so it cannot be trained here.")
        if task.labels:
            return _segmenter(recipe, start, found.datasets)
        return start or _new_restorer(recipe)

    start = None
    if resume and output.exists():
        model = initial(checkpoint.load(output))  # a preset may have changed since
        with suppress(RestoreError):  # it is wanted only for its score
            start = _start(recipe, listener, offline)
    else:
        start = _start(recipe, listener, offline)
        model = initial(copy.deepcopy(start))
    network = model.network.to(where).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    loading.check_task(task, network, recipe.start)
    if network.in_channels not in (1, 3):
        raise UsageError("A dual-pixel model cannot be trained here: a sample has only one view.")
    recipe = replace(
        recipe,
        steps=recipe.steps or (None if recipe.minutes else DEFAULT_STEPS),
        optimizer=recipe.optimizer or ("muon" if model.arch.startswith("lite") else "adamw"),
    )
    machine.keep_freed_memory()
    if where.type == "cuda":
        torch.backends.cudnn.benchmark = True  # a run has few shapes
    objective: Objective
    if task.labels:
        encoder = loading.open_encoder(network, listener, offline=offline)
        segmenter = cast(LiteSegmenter, _fast(network, where))
        objective = SegmentationObjective(recipe, found, segmenter, encoder, where)
    else:
        objective = RestorationObjective(recipe, found, _fast(network, where), where)
    about = {"data_sha256": found.digest()} | (
        {"start": start.about} if start and start.about else {}
    )
    trainer = Trainer(recipe, replace(model, about=about), objective, output, gate)
    if resume:
        trainer.resume(saved)
    if start:
        trainer.compare_with(initial(start).network)
    return trainer


def _fast(network: Network, device: torch.device) -> Network:
    """With the CPU's float32 kernels, unless the processor computes in bf16."""
    if device.type == "cpu" and not devices.native_precisions(device):
        with suppress(CompileError):
            return for_training(network, *library.load(target.host()))
    return network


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
    if recipe.arch != "lite" or (start and start.arch != PRESETS[recipe.task].arch):
        raise UsageError("Only lite can be trained to segment.")
    for found in sets:
        if not found.classes:
            raise UsageError(f"{found.folder} needs a classes.txt, with lines such as '1 sky'.")
        if found.classes != sets[0].classes:
            raise UsageError(f"{found.folder} and {sets[0].folder} list different classes.")
    arch, preset = PRESETS[recipe.task][:2]
    plain, _ = split_partial(sets[0].classes or ())
    classes = [entry._asdict() for entry in plain]
    config = {**(start.config if start else preset), "classes": classes}
    config["numbering"] = numbering_of(plain)
    network = models.build(arch, config)
    if not start:
        return Checkpoint(network, arch, config)
    names = [[entry["name"] for entry in listed] for listed in (classes, start.config["classes"])]
    dropped = () if names[0] == names[1] else ("coarse.", "fine.")
    kept = {k: t for k, t in start.network.state_dict().items() if not k.startswith(dropped)}
    network.load_state_dict(kept, strict=False)
    return replace(start, network=network, config=config)
