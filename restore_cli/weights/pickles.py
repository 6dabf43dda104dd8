"""Reads torch's pickle files without running anything that they name."""

import pickle
import pickletools
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

LEGACY_PICKLES = 4  # a magic number, a version, the machine, and then the content


class Inert:
    """Stands in for any class or function in a file that has nothing to do with its tensors."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load(path: Path) -> Any:
    """Training frameworks leave their own objects beside the weights; those come back `Inert`.

    A zip archive is mapped, not read, so an optimizer's state costs no memory.
    """
    is_zip = zipfile.is_zipfile(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _names(path)
    stand_ins: Any = [(Inert, name) for name in foreign]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    if isinstance(content, Inert):
        raise pickle.UnpicklingError
    return content


def _names(path: Path) -> set[str]:
    with path.open("rb") as file:
        steps = (step for _ in range(LEGACY_PICKLES) for step in pickletools.genops(file))
        named = (str(name) for operation, name, _ in steps if operation.name == "GLOBAL")
        return {name.replace("__builtin__ ", "builtins ").replace(" ", ".") for name in named}
