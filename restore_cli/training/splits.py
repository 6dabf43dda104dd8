"""A recipe's folders -> the pictures to train on, and those to validate on."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from numpy.random import Generator, default_rng

from restore_cli import tasks
from restore_cli.data import datasets, pairing
from restore_cli.data.datasets import Dataset
from restore_cli.data.pairing import Pair
from restore_cli.errors import UsageError
from restore_cli.training.recipe import Recipe

FEWEST_PICTURES = 4
HELD_BACK = 0.03
MOST_HELD_BACK = 16


@dataclass(frozen=True)
class Splits:
    datasets: list[Dataset]
    training: list[Pair]
    validation: list[Pair]

    def digest(self) -> str:
        """SHA-256 of the sorted list of the files' SHA-256s, whatever their names."""
        lines = []
        for path in {path for dataset in self.datasets for path in dataset.files}:
            with path.open("rb") as file:
                lines.append(hashlib.file_digest(file, "sha256").hexdigest() + "\n")
        return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()


def find(recipe: Recipe) -> Splits:
    masks = tasks.find(recipe.task).labels
    found = _training_sets(recipe, masks)
    pairs = [pair for dataset in found for pair in dataset.pairs]
    if recipe.val:
        given = [_validation_set(recipe, Path(folder), masks) for folder in recipe.val]
        found, held = found + given, [pair for dataset in given for pair in dataset.pairs]
    elif len(pairs) < FEWEST_PICTURES:
        raise UsageError(
            f"Training needs at least {FEWEST_PICTURES} pictures, one of them for validation; "
            f"found {len(pairs)} in {', '.join(str(dataset.folder) for dataset in found)}."
        )
    else:
        rng = default_rng(recipe.seed)
        held = [pair for group in by_kind(pairs) if group for pair in _hold_back(group, rng)]
    if not held:
        raise UsageError("Training needs pairs of at least two different clean pictures.")
    unseen = {os.path.realpath(pair.target) for pair in held}
    training = [pair for pair in pairs if os.path.realpath(pair.target) not in unseen]
    if not training:
        raise UsageError("All pictures are in --val; none is left to train on.")
    return Splits(found, training, held)


def by_kind(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The clean photos, and the true pairs."""
    return [pair for pair in pairs if not pair.input], [pair for pair in pairs if pair.input]


def _training_sets(recipe: Recipe, masks: bool) -> list[Dataset]:
    """`--input` and `--target` name the sides of the `--data` folder that they lie in, if any."""
    folders = [Path(folder) for folder in recipe.data]
    named: list[tuple[Path | None, Path | None, Path | None]] = []
    for inputs, targets in zip_longest(map(Path, recipe.inputs), map(Path, recipe.targets)):
        root = pairing.root_of(targets)
        holders = [
            folder
            for folder in folders
            if (not root.is_absolute() and (folder / root).exists())
            or (root.exists() and root.resolve().is_relative_to(folder.resolve()))
        ]
        named += [(folder, inputs, targets) for folder in holders] or [(None, inputs, targets)]
    plain = [(folder, None, None) for folder in folders if folder not in [n[0] for n in named]]
    command = f"restore train {recipe.task}"
    found = [
        datasets.find(*where, masks=masks, training=True, command=command)
        for where in (*plain, *named)
    ]
    datasets.check_unpaired(found[: len(plain)])
    return found


def _validation_set(recipe: Recipe, folder: Path, masks: bool) -> Dataset:
    """Its sides may be named like those of the training set."""
    for given in zip(recipe.inputs, recipe.targets, strict=False):
        inputs, targets = (folder / Path(side).name for side in given)
        if inputs != targets and inputs.is_dir() and targets.is_dir():
            return datasets.find(None, inputs, targets, masks=masks)
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    try:
        return datasets.find(folder, masks=masks)
    except UsageError as error:  # its advice would change what is trained on
        raise UsageError(
            f"--val: {str(error).split('. ')[0].rstrip('.')}. Give one split, with its pairs in "
            "input/ and target/ or in folders named like those of --input and --target."
        ) from error


def _hold_back(pairs: Sequence[Pair], rng: Generator) -> list[Pair]:
    """Inputs that share a target stay together."""
    targets = sorted({pair.target for pair in pairs})
    count = min(MOST_HELD_BACK, max(1, round(len(targets) * HELD_BACK)), len(targets) - 1)
    held = {targets[i] for i in rng.permutation(len(targets))[:count]}
    return [pair for pair in pairs if pair.target in held]
