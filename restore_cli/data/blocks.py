"""SIDD's .mat files: one array of (scene, block, H, W, 3). A block's path is `file.mat/1_32`."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from restore_cli.errors import ImageError, reason


def names(path: Path) -> list[str]:
    from scipy.io import whosmat

    shapes = [shape for _, shape, _ in _parse(whosmat, path) if len(shape) == 5 and shape[4] == 3]
    if len(shapes) != 1:
        raise ImageError(f"{path}: must hold one array of (scene, block, height, width, 3)")
    return [f"{scene + 1}_{block + 1}" for scene, block in np.ndindex(shapes[0][:2])]


def is_block(path: Path) -> bool:
    return path.parent.suffix.lower() == ".mat" and path.parent.is_file()


def read(path: Path) -> np.ndarray:
    scene, block = map(int, path.name.split("_"))
    array = _array(path.parent.absolute(), path.parent.stat().st_mtime_ns)
    return np.ascontiguousarray(array[scene - 1, block - 1])


@lru_cache(3)  # inputs, targets and another tool's results
def _array(path: Path, _modified: int) -> np.ndarray:
    from scipy.io import loadmat

    return next(x for x in _parse(loadmat, path).values() if np.shape(x)[4:] == (3,))


def _parse(reader: Callable[[str], Any], path: Path) -> Any:
    try:
        return reader(str(path))
    except NotImplementedError as error:
        raise ImageError(f"{path}: is in MATLAB's format 7.3; save it with -v7") from error
    except Exception as error:  # SciPy reports damage in many ways
        raise ImageError(f"{path}: is not a whole .mat file ({reason(error)})") from error
