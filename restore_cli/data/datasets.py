"""Finds the (damaged, clean) pairs of a data set, by name and never by sort order."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from restore_cli import formats
from restore_cli.errors import UsageError

# Words that mark a folder or a part of a file name, in any letter case.
DAMAGED = {"input", "inputs", "inputc", "source", "lq", "degraded", "noisy", "noise", "real"}
DAMAGED |= {"blur", "blurry", "blurred", "hazy", "haze", "rain", "rainy"}
CLEAN = {"target", "targets", "gt", "groundtruth", "ground_truth", "hq", "clean", "mean"}
CLEAN |= {"sharp", "clear", "norain"}
MARKS = DAMAGED | CLEAN
RAIN_LAYERS = ("rainregion", "rainstreak")  # by-products that Rain100L ships beside its inputs

Key = tuple[str, ...]


class Pair(NamedTuple):
    name: str
    input: Path | None
    """None when there is only a clean picture, to be damaged on the fly."""
    target: Path


class _File(NamedTuple):
    folders: Key
    stem: str
    path: Path


def pictures(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    names = list(formats.walk(folder))
    if not names:
        raise UsageError(f"There are no pictures in {folder}.")
    return names


def find(folder: Path) -> list[Pair]:
    """The pairs below `folder`, or its pictures with no input if it is not a paired set."""
    names = [PurePosixPath(name) for name in pictures(folder)]
    sides: dict[bool, list[_File]] = {False: [], True: []}
    for name in names:
        folders = name.parent.parts
        marked = [part for part in folders if part.lower() in MARKS][-1:]
        words = marked or [word for word in _words(name.stem) if word in MARKS][-1:]
        if words and not name.stem.lower().startswith(RAIN_LAYERS):
            rest = tuple(part for part in folders if part not in marked)
            sides[words[0].lower() in CLEAN].append(_File(rest, name.stem, folder / name))
    # A few photos that happen to be called "rain" and "clear" do not make a paired set.
    if all(sides.values()) and 4 * sum(map(len, sides.values())) >= len(names):
        return _match(sides[False], sides[True])
    return [Pair(str(name.with_suffix("")), None, folder / name) for name in names]


def pair(inputs: Path, targets: Path) -> list[Pair]:
    """The pairs of two folders that the user has named."""
    return _match(_files(inputs), _files(targets))


def locate(folder: Path, pairs: list[Pair], suffixes: Iterable[str]) -> list[Path]:
    """Each pair's picture among another tool's outputs, which may have a suffix added."""
    by_stem = defaultdict(list)
    for file in _files(folder):
        stem = re.sub(f"_({'|'.join(suffixes)})$", "", file.stem)
        for key in {stem, file.stem}:
            by_stem[key].append(file)
    found, stems = [], Counter(PurePosixPath(pair.name).name for pair in pairs)
    uses = Counter(pair.target for pair in pairs)
    for name, _, target in pairs:
        wanted = PurePosixPath(name)
        # A target that several inputs share cannot lend its name to their results.
        files = by_stem.get(wanted.name) or by_stem.get(target.stem, []) * (uses[target] == 1)
        if len(files) > 1 or stems[wanted.name] > 1:
            files = [file for file in files if set(wanted.parent.parts) <= set(file.folders)]
        if len(files) != 1:
            raise UsageError(f"{folder} has {len(files) or 'no'} pictures named like {name}.")
        found.append(files[0].path)
    return found


def _files(folder: Path) -> list[_File]:
    names = map(PurePosixPath, pictures(folder))
    return [_File(name.parent.parts, name.stem, folder / name) for name in names]


def _words(stem: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?", stem.lower())


def _unmarked(file: _File) -> Key:
    return tuple(word for word in _words(file.stem) if word not in MARKS)


def _match(inputs: list[_File], targets: list[_File]) -> list[Pair]:
    """By the same stem; else by the stem without its marks (`rain-1`, `norain-1`); else, for a
    target with no such input, by the stem's start (`1400_1`, `1400`)."""
    exact, loose = defaultdict(list), defaultdict(list)
    for target in targets:
        exact[target.folders, target.stem].append(target.path)
        loose[target.folders, _unmarked(target)].append(target.path)
    taken = {(file.folders, _unmarked(file)) for file in inputs}
    pairs: dict[str, Pair] = {}
    alone = []
    for file in inputs:
        words = _unmarked(file)
        starts = [(file.folders, words[:n]) for n in range(len(words) - 1, 0, -1)]
        candidates = [
            exact.get((file.folders, file.stem)),
            loose.get((file.folders, words)),
            *(loose.get(key) for key in starts if key not in taken),
        ]
        partners = next(filter(None, candidates), [])
        name = "/".join((*file.folders, file.stem))
        if len(partners) > 1:
            raise UsageError(f"{file.path} fits both {partners[0]} and {partners[1]}.")
        if name in pairs:
            raise UsageError(f"{file.path} and {pairs[name].input} are both inputs for '{name}'.")
        if partners:
            pairs[name] = Pair(name, file.path, partners[0])
        else:
            alone.append(file.path)
    used = {pair.target for pair in pairs.values()}
    alone += [target.path for target in targets if target.path not in used]
    if alone:
        more = f" and {len(alone) - 5} more" if len(alone) > 5 else ""
        raise UsageError(f"No partner was found for {', '.join(map(str, alone[:5]))}{more}.")
    return list(pairs.values())
