"""Finds a data set's pairs of pictures, or of pictures and masks. Where the names leave a doubt,
it stops with the options that settle it."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from restore_cli import images
from restore_cli.data import blocks, layouts, pairing
from restore_cli.data.pairing import File, Pair
from restore_cli.errors import UsageError
from restore_cli.masks import classes as class_lists
from restore_cli.masks.classes import Classes

SIDD = ("ValidationNoisyBlocksSrgb.mat", "ValidationGtBlocksSrgb.mat")
SUGGESTIONS_TRIED = 6

Splits = dict[str | None, list[int]]


@dataclass(frozen=True)
class Dataset:
    folder: Path
    """The deepest one that holds both sides."""
    pairs: list[Pair]
    notes: tuple[str, ...] = ()
    classes: Classes | None = None
    """For masks, what `classes_file` lists."""
    ignored: Collection[int] = ()
    classes_file: Path | None = None

    @cached_property
    def targets_folder(self) -> Path:
        return _common(list({pair.target.parent for pair in self.pairs}))

    def is_named(self, title: str) -> bool:
        """Whether the folders around the targets name this test set, such as `SOTS outdoor`."""
        above = Path(os.path.abspath(self.folder)).parts[-3:]
        names = [*above, *Path(os.path.abspath(self.targets_folder)).parts[-3:]]
        here = " ".join(names).lower().replace("adechallengedata2016", "ade20k")
        here = here.replace(SIDD[1].lower(), "sidd")
        wanted, present = (set(re.findall("[a-z0-9]+", text)) for text in (title.lower(), here))
        return wanted <= present and layouts.split_of(names) != "train"

    @property
    def files(self) -> set[Path]:
        """Every file that it is read from."""
        paths = [self.classes_file, *(path for pair in self.pairs for path in pair[1:])]
        return {path.parent if blocks.is_block(path) else path for path in paths if path}


def find(
    folder: Path | None,
    inputs: Path | None = None,
    targets: Path | None = None,
    *,
    masks: bool = False,
    classes: Path | None = None,
    training: bool = False,
    command: str = "",
) -> Dataset:
    """The pairs below `folder`, or its pictures with no input if nothing hints at pairs.

    `inputs` and `targets` name the sides: folders, patterns or .mat files, inside `folder` if that
    is given. `targets` alone declares clean pictures. A refusal suggests options to add to
    `command`, for the training split or else for the test split.
    """
    if folder and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    inputs, targets = (_inside(folder, side) for side in (inputs, targets))
    if folder and not (inputs or targets) and all((folder / name).exists() for name in SIDD):
        inputs, targets = (folder / name for name in SIDD)
    if folder and masks and bool(inputs) != bool(targets):
        inputs = inputs or _usual(folder, pairing.PHOTOS)
        targets = targets or _usual(folder, pairing.MASKS)
    search = _Search(masks, training, command)
    if inputs and targets:
        found = search.named(inputs, targets)
    elif targets and not masks:
        found = search.one_split(pairing.root_of(targets), _clean(pairing.files(targets)))
    elif folder and not (inputs or targets):
        found = search.unaided(folder)
    else:
        raise UsageError("Name the data set's folder, or both --input and --target.")
    if masks and (path := classes or _classes_file(found, folder)):
        listed, ignored = class_lists.read(path)
        return replace(found, classes=listed, ignored=ignored, classes_file=path)
    return found


def check_unpaired(found: Sequence[Dataset]) -> None:
    """Folders that were given one by one as clean may be the two sides of pairs."""
    clean = [dataset for dataset in found if not dataset.pairs[0].input]
    for one, other in combinations(clean, 2):
        names = [{pairing.unmarked(pair.name) for pair in x.pairs} for x in (one, other)]
        are_siblings = one.folder.parent == other.folder.parent and one.folder != other.folder
        if are_siblings and 2 * len(names[0] & names[1]) > min(map(len, names)):
            raise UsageError(
                f"{one.folder} and {other.folder} have matching names. If they are pairs, name "
                "the sides with --input and --target; if both are clean, give each as a --target."
            )


def short_names(found: Sequence[Dataset]) -> list[str]:
    """Each folder's name, with those above it if it is a split's or another set's too."""
    paths = [Path(os.path.abspath(dataset.folder)).parts for dataset in found]

    def name(parts: tuple[str, ...]) -> str:
        depth = 2 if layouts.SPLIT.fullmatch(parts[-1].lower()) else 1
        while any(other != parts and other[-depth:] == parts[-depth:] for other in paths):
            depth += 1
        return Path(*parts[-depth:]).as_posix()

    return [name(parts) for parts in paths]


def read(path: Path) -> images.Picture:
    """A pair's picture, which may be a block of a .mat file."""
    return images.Picture(blocks.read(path)) if blocks.is_block(path) else images.read_named(path)


@dataclass(frozen=True)
class _Search:
    masks: bool
    training: bool
    command: str

    def named(self, inputs: Path, targets: Path) -> Dataset:
        sides = [pairing.files(inputs), pairing.files(targets)]
        paths = [{os.path.abspath(file.path) for file in side} for side in sides]
        if paths[0] == paths[1]:
            raise UsageError(f"--input and --target name the same pictures: {targets}.")
        for outer, inner in ((0, 1), (1, 0)):  # one side may lie inside the other
            if paths[inner] < paths[outer]:
                sides[outer] = [
                    f for f in sides[outer] if os.path.abspath(f.path) not in paths[inner]
                ]
        pairs, problem = pairing.match(*sides, masks=self.masks)
        if problem:
            raise UsageError(problem)
        roots = pairing.root_of(inputs), pairing.root_of(targets)
        return replace(self.one_split(roots[1], pairs), folder=_common(roots))

    def unaided(self, folder: Path) -> Dataset:
        files = pairing.files(folder)
        pairs, problem = layouts.recognise(files, masks=self.masks)
        if pairs and not problem:
            used = {path for pair in pairs for path in pair[1:]}
            rest = [file.path for file in files if file.path not in used]
            note = f"{len(rest)} pictures are in no pair and were left out, such as "
            notes = (f"{note}{rest[0]}",) if rest else ()
            return replace(self.one_split(folder, pairs, strict=True), notes=notes)
        splits, wanted = layouts.by_split([file.path for file in files], folder), files
        twins = layouts.twins(files)
        advice = "Name the two sides with --input and --target."
        if _is_mixed(splits, strict=True):
            problem, wanted = _merged(folder, splits), [files[i] for i in self.wanted(splits)]
            twins = layouts.twins(wanted)[: SUGGESTIONS_TRIED // 2] + twins
            twins = [(a, b) for a, b in twins if layouts.split_of([a]) == layouts.split_of([b])]
            advice = self.name_one(folder, _clean(wanted))
        for twin in twins[:SUGGESTIONS_TRIED]:
            sides = [folder / side for side in twin]
            with suppress(UsageError):
                # Two of many folders that look alike are scenes, not sides.
                if 3 * len(self.named(*sides).pairs) >= len(wanted) or layouts.leans(*twin):
                    roles = "the masks" if self.masks else "the clean ones"
                    advice = f"If {sides[1]} holds {roles}, use: {self.suggestion(*sides)}"
                    break
        if problem:
            raise UsageError(f"{problem} {advice}")
        if self.masks:
            raise UsageError(f"Cannot tell the pictures in {folder} from their masks. {advice}")
        if twins:
            doubt = "{} and {} have matching names".format(*(folder / side for side in twins[0]))
        elif damaged := layouts.damaged(files):
            doubt = f"{damaged[0].path} is named as damaged, but has no partner"
        else:
            return Dataset(folder, _clean(files))
        clean = shlex.join(["--target", str(folder)])
        raise UsageError(f"{doubt}. If all pictures are clean, give {clean} instead. {advice}")

    def one_split(self, folder: Path, pairs: list[Pair], *, strict: bool = False) -> Dataset:
        splits = layouts.by_split([pair.target for pair in pairs], folder)
        if _is_mixed(splits, strict=strict):
            advice = self.name_one(folder, [pairs[index] for index in self.wanted(splits)])
            raise UsageError(f"{_merged(folder, splits)} {advice}")
        return Dataset(folder, pairs)

    def wanted(self, splits: Splits) -> list[int]:
        order = ("train", None, "val") if self.training else ("test", "val")
        return next(splits[name] for name in order if name in splits)

    def name_one(self, root: Path, pairs: Sequence[Pair]) -> str:
        columns = [pair.input for pair in pairs if pair.input], [pair.target for pair in pairs]
        sides = [_common([path.parent for path in column]) for column in columns if column]
        if sides[-1] == root:
            return "Name one with --input and --target, which take patterns such as 'test_*'."
        return f"Name one: {self.suggestion(*dict.fromkeys(sides))}"

    def suggestion(self, *sides: Path) -> str:
        if len(sides) == 2:
            options = ["--input", str(sides[0]), "--target", str(sides[1])]
        else:
            options = ["--data", str(sides[0])] if self.training else [str(sides[0])]
        return f"{self.command} {shlex.join(options)}".strip()


def _is_mixed(splits: Splits, *, strict: bool) -> bool:
    """Whether there are several. If `strict`, pictures of none count beside a test split."""
    return len(splits.keys() - (set() if strict and "train" not in splits else {None})) > 1


def _merged(folder: Path, splits: Splits) -> str:
    names = " and ".join(name or "other" for name in splits)
    return f"{folder} holds {names} pictures, which are never merged."


def _clean(files: Sequence[File]) -> list[Pair]:
    return [Pair(file.name, None, file.path) for file in files]


def _inside(folder: Path | None, side: Path | None) -> Path | None:
    """Inside the data set's folder, unless it is found only outside."""
    if folder and side:
        root = pairing.root_of(side)
        return folder / side if (folder / root).exists() or not root.exists() else side
    return side


def _usual(folder: Path, names: Collection[str]) -> Path | None:
    found = [path for path in folder.iterdir() if path.name.lower() in names]
    return found[0] if len(found) == 1 else None


def _common(folders: Sequence[Path]) -> Path:
    if len({folder.anchor for folder in folders}) > 1:
        folders = [folder.absolute() for folder in folders]
    same_drive = [folder for folder in folders if folder.anchor == folders[-1].anchor]
    return Path(os.path.commonpath(same_drive))


def _classes_file(found: Dataset, given: Path | None) -> Path | None:
    """The nearest above the masks: inside the data set, or beside it if it is a split."""
    top = Path(os.path.abspath(found.folder))
    top = top.parent if layouts.split_of([top.name]) else top
    masks = Path(os.path.abspath(found.targets_folder))
    folders = [folder for folder in (masks, *masks.parents) if folder.is_relative_to(top)]
    paths = (folder / "classes.txt" for folder in (*folders, given) if folder)
    return next((path for path in paths if path.exists()), None)
