"""What the names below a folder tell: which files are inputs, targets, twins or splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from restore_cli.data import pairing
from restore_cli.data.pairing import File, Pair, words

SPLIT = re.compile(r"(train|e?val|test)(?:ing|id|idation|val|uation)?(?:sets?|data|annot|[ab])?")
FILLER = re.compile(r"(?<=.)(crops?|imgs?|images?|sets?|data)$")
# Too vague to pair by (low light is damage, low ISO is not), but good for ordering a suggestion.
LIKELY_INPUT = {"before", "low", "lr", "in", "bad", "old", "dark", "short", "jpg"}
LIKELY_TARGET = {"after", "high", "hr", "good", "original", "ref", "reference", "truth", "long"}
LIKELY_TARGET |= {"originals", "normal"}


def recognise(files: Sequence[File], *, masks: bool) -> tuple[list[Pair], str | None]:
    """The pairs, if the names say which side is which, and what is wrong with them."""
    failures: list[tuple[list[Pair], str | None]] = []
    for inputs, targets, others in _readings(files, masks):
        if not (inputs or targets):
            continue
        pairs, problem = pairing.match(inputs or others, targets or others, masks=masks)
        # A few photos that happen to be called "rain" and "clear" do not make a paired set.
        evidence = len(inputs) + len(targets) if inputs and targets else 2 * len(pairs)
        if 4 * evidence >= len(files):
            if not problem:
                return pairs, None
            failures.append((pairs, problem))
    return max(failures, key=lambda failure: len(failure[0]), default=([], None))


def damaged(files: Sequence[File]) -> list[File]:
    """The files that are named as damaged, if they are a good part of the set."""
    inputs = max((reading[0] for reading in _readings(files, masks=False)), key=len)
    inputs = [file for file in inputs if file.stem.lower() not in pairing.DAMAGED or file.folders]
    return inputs if 3 * len(inputs) >= len(files) else []


def split_of(names: Iterable[str]) -> str | None:
    """`train`, `val` or `test`, by the last of these names that tells."""
    spaced = (re.sub("(?<=[a-z])(?=[A-Z])", " ", name) for name in names)
    found = [fit[1] for name in spaced for word in words(name) if (fit := SPLIT.fullmatch(word))]
    return found[-1].removeprefix("e") if found else None


def by_split(paths: Sequence[Path], root: Path) -> dict[str | None, list[int]]:
    """The indices in each split. File names count only if all of them tell one."""
    split = cache(lambda folder: split_of(folder.relative_to(root).parts))
    by_stem = all(split_of([path.stem]) for path in paths)
    found = defaultdict(list)
    for index, path in enumerate(paths):
        found[split(path.parent) or (split_of([path.stem]) if by_stem else None)].append(index)
    return found


def leans(first: str, last: str) -> bool:
    """Whether these patterns' names hint at inputs and targets."""
    return _leaning(first) != _leaning(last)


def twins(files: Sequence[File]) -> list[tuple[str, str]]:
    """Patterns of (inputs, targets) whose files have the same names, the likeliest first."""
    groups, sizes = defaultdict(set), Counter[str]()
    for file in files:
        variants = set(_variants(file))
        sizes.update({pattern for _, pattern in variants})
        for key, pattern in variants:
            groups[key].add(pattern)
    counts = Counter[tuple[str, str, str]]()
    for (kind, *_), patterns in groups.items():
        if len(patterns) > 1:
            first, *_, last = sorted(patterns, key=lambda p: (_leaning(p), len(p), p))
            counts[kind, first, last] += 1
    found = {}
    for (kind, first, last), count in counts.items():
        hinted = leans(first, last)
        enough = min(2, len(files) // 2) if "folder" in kind else len(files) / 4
        if count >= enough and 2 * count >= min(sizes[first], sizes[last]):
            numbered = re.sub(r"\d", "", first) == re.sub(r"\d", "", last)
            if hinted or (kind != "prefix" and (kind != "name" or count > 1)):
                found[first, last] = (not hinted, numbered, -count, first.count("*"), first)
    return sorted(found, key=found.__getitem__)


def _readings(files: Sequence[File], masks: bool) -> Iterator[list[list[File]]]:
    """Inputs, targets and other files: by a folder's whole name or else a word of the stem; by a
    word of a folder's name (`train_blur`, `inputcrop`); by the stem alone."""
    marks = (pairing.PHOTOS, pairing.MASKS) if masks else (pairing.DAMAGED, pairing.CLEAN)
    side_of = {word: side for side in (0, 1) for word in marks[side]}

    def last_mark(found: Iterable[str]) -> int | None:
        return next((side_of[word] for word in reversed([*found]) if word in side_of), None)

    @cache
    def by_whole(name: str) -> int | None:
        return side_of.get(re.sub("[ -]", "_", name.lower()))

    @cache
    def by_word(name: str) -> int | None:
        spaced = words(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
        if {"no", "non", "not", "free", "without"} & set(spaced):
            return None
        return last_mark([*(FILLER.sub("", word) for word in spaced), *spaced, "_".join(spaced)])

    for by_folder in (by_whole, by_word, lambda _: None):
        sides: list[list[File]] = [[], [], []]
        for file in files:
            marked = [(i, s) for i, n in enumerate(file.folders) if (s := by_folder(n)) is not None]
            if marked:
                at, side = marked[-1]
                sides[side].append(
                    file._replace(folders=file.folders[:at] + file.folders[at + 1 :])
                )
            else:
                mark = last_mark(words(file.stem))
                sides[2 if mark is None else mark].append(file)
        yield sides


def _variants(file: File) -> Iterator[tuple[tuple[Any, ...], str]]:
    """For each part of the path in which a twin could differ: the rest, and the file's pattern."""
    folders, stem = file.folders, file.stem
    numbers = tuple(re.findall(r"\d+", stem))

    def keys(folder: str) -> Iterator[tuple[object, ...]]:
        name = numbers or tuple(w for w in pairing.unmarked(stem) if w not in words(folder))
        yield from (("folder", name), ("folder, first number", name[:1]))

    for key in keys(folders[-1] if folders else ""):
        yield (f"any {key[0]}", key[1]), "/".join(folders) or "."
    for at, folder in enumerate(folders):
        for parents, key in product({folders[:at], ("*",) * at}, keys(folder)):
            yield (*key, parents, folders[:at], folders[at + 1 :]), "/".join((*parents, folder))
    stars = "*/" * len(folders)
    yield ("extension", folders, stem), f"{stars}*{file.path.suffix}"
    if folders and not numbers:
        yield ("name", folders), stars + stem
    yield ("suffix", folders, stem), f"{stars}*"
    if fit := re.fullmatch(r"(.+?)([-_. ][^\W\d_]+\d*|(?<=\d)[^\W\d_]+)", stem):
        yield ("suffix", folders, fit[1]), f"{stars}*{fit[2]}"
    if fit := re.fullmatch(r"([^\W\d_]+)([\W\d_].*)", stem):
        yield ("prefix", folders, fit[2]), f"{stars}{fit[1]}*"


def _leaning(pattern: str) -> int:
    """Negative for a name that suggests inputs, positive for targets."""
    found = set(words(pattern.rpartition("/")[2]))
    inputs = pairing.DAMAGED | pairing.PHOTOS | LIKELY_INPUT
    return bool(found & (pairing.CLEAN | pairing.MASKS | LIKELY_TARGET)) - bool(found & inputs)
