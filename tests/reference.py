"""Reproducible weights and inputs for the files in `conformance/`."""

import zlib
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "conformance"


def state_dict(variant, known=None):
    """Every tensor of the published layout, filled with seeded numbers. Variants that share
    tensors can share `known`."""
    known = {} if known is None else known
    y, x = np.divmod(np.arange(64), 8)
    position_index = (y[:, None] - y + 7) * 15 + (x[:, None] - x + 7)
    state = {}
    for line in (FOLDER / f"{variant}.keys.tsv").read_text().splitlines():
        key, shape, dtype, mean, std = line.split("\t")
        if line in known:
            state[key] = known[line]
            continue
        if mean == "-":
            values = position_index if shape else np.zeros(())
        else:
            draws = np.random.RandomState(zlib.crc32(key.encode()))
            values = float(mean) + float(std) * draws.standard_normal([*map(int, shape.split(","))])
        state[key] = known[line] = torch.from_numpy(values.astype(dtype))
    return state


def blocky_picture(height, width, seed):
    draws = np.random.RandomState(seed)
    blocks = draws.randint(0, 192, (height // 24 + 1, width // 24 + 1, 3), dtype=np.int64)
    grain = draws.randint(0, 64, (height, width, 3), dtype=np.int64)
    return (np.kron(blocks, np.ones((24, 24, 1), int))[:height, :width] + grain).astype(np.uint8)
