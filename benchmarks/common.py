"""Pictures, timing and printing that the benchmarks share."""

import subprocess
import sys
import time
from typing import NamedTuple

import cv2
import numpy as np
import psutil
from skimage import data

RESTORE = [sys.executable, "-m", "restore_cli"]


class Run(NamedTuple):
    seconds: float
    megabytes: list[float]


def timed(*command: object) -> Run:
    """Wall time, and resident memory every 20 ms."""
    started, memory = time.perf_counter(), []
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory.append(process.memory_info().rss / 1e6)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} failed")
    return Run(time.perf_counter() - started, memory)


def picture(width: int, height: int, sigma: float = 15) -> np.ndarray:
    """A noisy uint8 RGB photo of any size: one photograph, mirrored outwards."""
    base = data.astronaut()
    clean = np.pad(base, [(0, max(0, n - 512)) for n in (height, width)] + [(0, 0)], "symmetric")
    noise = np.empty((height, width, 3), np.int16)
    cv2.setRNGSeed(0)
    cv2.randn(noise.reshape(height, -1), 0, sigma)
    return cv2.add(clean[:height, :width], noise, dtype=cv2.CV_8U)


def decibels(a: np.ndarray, b: np.ndarray) -> float:
    return float(cv2.PSNR(np.ascontiguousarray(a), np.ascontiguousarray(b)))


def row(*cells: object) -> None:
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
