"""Reproducible weights and inputs for the files in `conformance/`."""

import zlib
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "conformance"


def state_dict(variant):
    """Every tensor of the published layout, filled with seeded numbers."""
    y, x = np.divmod(np.arange(64), 8)
    position_index = (y[:, None] - y + 7) * 15 + (x[:, None] - x + 7)
    state = {}
    for line in (FOLDER / f"{variant}.keys.tsv").read_text().splitlines():
        key, shape, dtype, mean, std = line.split("\t")
        if mean == "-":
            values = position_index
        else:
            draws = np.random.RandomState(zlib.crc32(key.encode()))
            values = float(mean) + float(std) * draws.standard_normal([*map(int, shape.split(","))])
        state[key] = torch.from_numpy(values.astype(dtype))
    return state


def blocky_picture(side, seed):
    draws = np.random.RandomState(seed)
    blocks = draws.randint(0, 192, (side // 24 + 1, side // 24 + 1, 3), dtype=np.int64)
    grain = draws.randint(0, 64, (side, side, 3), dtype=np.int64)
    return (np.kron(blocks, np.ones((24, 24, 1), int))[:side, :side] + grain).astype(np.uint8)
