"""Matches files with their partners by name, never by sort order."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from restore_cli import formats
from restore_cli.data import blocks
from restore_cli.errors import UsageError

# Words that tell what a folder or a file holds, in any letter case.
DAMAGED = {"input", "inputs", "inputc", "source", "lq", "degraded", "noisy", "noise", "real"}
DAMAGED |= {"blur", "blurry", "blurred", "hazy", "haze", "rain", "rainy"}
CLEAN = {"target", "targets", "gt", "groundtruth", "ground_truth", "hq", "clean", "mean"}
CLEAN |= {"sharp", "clear", "norain"}
PHOTOS = {"images", "image", "img", "imgs", "img_dir", "jpegimages", "leftimg8bit", "input"}
MASKS = {"labels", "label", "masks", "mask", "annotations", "ann_dir", "gt", "gtfine", "target"}
MASKS |= {"segmentationclass", "segmentationclasscontext"}
# What Rain100L, Levin's set, Cityscapes and our own commands put beside the pictures.
BY_PRODUCT = re.compile(
    r"(rainregion|rainstreak|kernel)-?\d+|.*_(gtFine_(color|instanceIds|labelIds)|overlay|compare)"
)
WORD = re.compile(r"[^\W\d_]+|\d+(?:\.\d+)?")


class Pair(NamedTuple):
    name: str
    input: Path | None
    """None when there is only a clean picture, to be damaged on the fly."""
    target: Path


class File(NamedTuple):
    folders: tuple[str, ...]
    stem: str
    path: Path

    @property
    def name(self) -> str:
        return "/".join((*self.folders, self.stem))


def files(source: Path) -> list[File]:
    """The pictures of a folder or a .mat file, or those that fit a pattern such as `*/low` or
    `*_a.png`. These are named by what the stars stand for."""
    if source.suffix.lower() == ".mat" and source.is_file():
        return [File((), name, source / name) for name in blocks.names(source)]
    root = root_of(source)
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder.")
    wanted = "*" if root == source else source.relative_to(root).as_posix().removesuffix(".*")
    pattern = re.compile("([^/]*)".join(map(re.escape, wanted.split("*"))) + "(?:/(.*))?", re.S)
    found = []
    for name in formats.walk(root):
        bare = os.path.splitext(name)[0]
        if fit := pattern.fullmatch(bare) or pattern.fullmatch(name):
            *folders, stem = _composed("/".join(filter(None, fit.groups()))).split("/")
            found.append(File(tuple(folders), stem, root / name))
    if not found:
        raise UsageError(f"There are no pictures in {source}.")
    return [file for file in found if not BY_PRODUCT.fullmatch(file.stem)] or found


def root_of(source: Path) -> Path:
    """A pattern's folder before the first star."""
    return next(p for p in (source, *source.parents) if "*" not in str(p) or p.exists())


def words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(text.lower()))


def unmarked(stem: str, marks: Set[str] = DAMAGED | CLEAN) -> tuple[str, ...]:
    return tuple(word for word in words(stem) if word not in marks)


def match(
    inputs: Sequence[File], targets: Sequence[File], *, masks: bool
) -> tuple[list[Pair], str | None]:
    """The pairs, and what is wrong if they do not use every file, or if there is a doubt."""
    marks = PHOTOS | MASKS if masks else DAMAGED | CLEAN
    keys = [[unmarked(file.stem, marks) for file in side] for side in (inputs, targets)]
    first = _match(inputs, targets, *keys)
    if not first[1]:
        return first
    second = _match(inputs, targets, *map(_distinctive, (inputs, targets), keys))
    return second if len(second[0]) > len(first[0]) else first


def locate(source: Path, pairs: Sequence[Pair]) -> list[Path]:
    """Each pair's file among another tool's outputs: named like its input or its target, with
    any one suffix."""
    index = defaultdict(list)
    for file in files(source):
        for end in {len(file.stem), *(word.end() for word in WORD.finditer(file.stem))}:
            for folder in {"", *file.folders}:
                index[file.stem[:end], folder].append(file)
    names = [PurePosixPath(pair.name) for pair in pairs]
    stems, uses = Counter(name.name for name in names), Counter(pair.target for pair in pairs)

    def candidates(name: PurePosixPath, target: Path) -> dict[str, list[Path]]:
        """By suffix. A target that several inputs share cannot lend its name to their results."""
        found = defaultdict(list)
        for stem in [name.name, _composed(target.stem)][: 1 + (uses[target] == 1)]:
            near = index[stem, name.parent.name]
            near = [file for file in near if set(name.parent.parts) <= set(file.folders)]
            for file in near or (index[stem, ""] if stems[name.name] == 1 else ()):
                if file.stem == stem or file.stem not in stems:
                    found[file.stem[len(stem) :]].append(file.path)
            if found:
                break
        return found

    options = [candidates(name, pair.target) for name, pair in zip(names, pairs, strict=True)]
    counts = Counter(suffix for option in options for suffix in option)
    complete = sorted(suffix for suffix, count in counts.items() if count == len(pairs))
    if len(complete) > 1 and (complete[0] or "*" not in str(source)):
        stars = Path(*["*"] * len(options[0][complete[0]][0].relative_to(root_of(source)).parts))
        choices = (f"--restored '{root_of(source) / stars}{suffix}'" for suffix in complete[:4])
        raise UsageError(f"{source} has several results for each picture: {' or '.join(choices)}.")
    suffix = (
        complete[0] if complete else max(filter(None, counts), key=counts.__getitem__, default="")
    )
    chosen = [option.get(suffix) or option.get("", []) for option in options]
    for name, paths in zip(names, chosen, strict=True):
        if len(paths) != 1:
            raise UsageError(f"{source} has {len(paths) or 'no'} pictures named like {name}.")
    return [paths[0] for paths in chosen]


def _composed(name: str) -> str:
    """macOS spells accents otherwise than Linux and Windows."""
    return unicodedata.normalize("NFC", name)


def _distinctive(side: Sequence[File], keys: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Each key, less its folder's words and the ending that all share (`_leftImg8bit`)."""
    keys = [
        tuple(word for word in key if word[0].isdigit() or word not in words(file.path.parent.name))
        for file, key in zip(side, keys, strict=True)
    ]
    columns = zip(*(key[:0:-1] for key in keys), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    while shared and shared[-1][0].isdigit():
        shared.pop()
    return [key[: len(key) - len(shared)] for key in keys]


def _match(
    inputs: Sequence[File],
    targets: Sequence[File],
    input_keys: Sequence[tuple[str, ...]],
    target_keys: Sequence[tuple[str, ...]],
) -> tuple[list[Pair], str | None]:
    """By the same stem; else by the same key (`rain-1`, `norain-1`); else, for a target with no
    such input, by the key's start (`1400_1`, `1400`)."""
    exact, loose = defaultdict(list), defaultdict(list)
    for target, key in zip(targets, target_keys, strict=True):
        exact[target.name].append(target.path)
        loose[target.folders, key].append(target.path)
    taken = {(file.folders, key) for file, key in zip(inputs, input_keys, strict=True)}
    pairs: dict[str, Pair] = {}
    alone, doubt = [], None
    for file, key in zip(inputs, input_keys, strict=True):
        starts = [(file.folders, key[:n]) for n in range(len(key) - 1, 0, -1)]
        candidates = [
            exact.get(file.name),
            loose.get((file.folders, key)),
            *(loose.get(start) for start in starts if start not in taken),
        ]
        partners = next(filter(None, candidates), [])
        if len(partners) > 1:
            doubt = doubt or f"{file.path} fits both {partners[0]} and {partners[1]}."
        if other := pairs.get(file.name):
            doubt = doubt or f"{file.path} and {other.input} are both inputs for '{file.name}'."
        if partners:
            pairs[file.name] = Pair(file.name, file.path, partners[0])
        else:
            alone.append(file.path)
    used = {pair.target for pair in pairs.values()}
    alone += [target.path for target in targets if target.path not in used]
    if alone and not doubt:
        more = f" and {len(alone) - 3} more" if len(alone) > 3 else ""
        doubt = f"No partner was found for {', '.join(map(str, alone[:3]))}{more}."
    return list(pairs.values()), doubt
