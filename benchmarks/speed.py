"""Times every model through the API and the command line, beside its peers.

    python benchmarks/speed.py [MODEL...] [--every-peer] [--device cuda]

Each contestant runs in a process of its own. A warm time is the best of a few runs, or one run
where that takes over ten seconds.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contestants
import cv2
import numpy as np
import torch
from common import RESTORE, decibels, header, picture, row, timed
from contestants import MODELS

from restore_cli.engine import devices
from restore_cli.engine.backends import Kernels
from restore_cli.engine.precision import DTYPES
from restore_cli.kernels.layers.vit import linear

KEPT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "2147483647"}
SMALL, HD, LARGE = (256, 256), (1280, 720), (4000, 3000)
FOLDER_FILES = {"lite": 40, "large": 3}
Size = tuple[int, int]


def races(name: str, every_peer: bool) -> dict[Size, list[str]]:
    """Compiling and exporting take minutes for each size, so by default they get one size."""
    task, arch, _, in_spandrel = MODELS[name]
    prepared = ["eager", "compiled", *["onnxruntime", "openvino"] * in_spandrel]
    if task == "segment":  # it resizes every picture, so peers meet it where it does not
        return {(512, 512): prepared, HD: []} if arch else {(640, 480): prepared, HD: [], LARGE: []}
    if arch:
        return {SMALL: prepared, HD: prepared if every_peer else []}
    compiled = ["compiled"] * (every_peer or task == "denoise")
    return {SMALL: ["nl-means"], HD: ["nl-means", *compiled], LARGE: ["nl-means"]}


def compete(name: str, contestant: str, size: Size, arguments: argparse.Namespace) -> None:
    run, pixels = (
        contestants.prepare(name, contestant, arguments.folder, arguments.device),
        picture(*size),
    )
    started = time.perf_counter()
    run(pixels if contestant in ("compiled", "onnxruntime", "openvino") else picture(128, 128))
    wait, times = time.perf_counter() - started, []
    while sum(times) < 2 or (len(times) < 2 and sum(times) < 10):
        started = time.perf_counter()
        result = run(pixels)
        times.append(time.perf_counter() - started)
    np.savez(arguments.folder / "result.npz", seconds=min(times), wait=wait, pixels=result)


def measure(name: str, contestant: str, size: Size, arguments: argparse.Namespace) -> dict | None:
    command = [sys.executable, __file__, name, "--one", contestant, *map(str, size)]
    command += ["--folder", str(arguments.folder), "--device", arguments.device]
    environment = os.environ | ({} if contestant == "ours" else KEPT_ALLOCATOR)
    if subprocess.run(command, env=environment, check=False).returncode:
        return None
    return dict(np.load(arguments.folder / "result.npz"))


def through_cli(name: str, size: Size, count: int, arguments: argparse.Namespace) -> tuple:
    """Seconds from start to exit, and peak megabytes."""
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(count):
            cv2.imwrite(f"{scratch}/{index}.jpg", picture(*size))
        path = contestants.weights(name, arguments.folder)
        options = ["--weights", path] if path else ["-m", "lite"]
        options += ["-o", f"{scratch}/out", "--device", arguments.device]
        run = timed(*RESTORE, MODELS[name].task, scratch, "-q", *options)
    return run.seconds, round(max(run.megabytes))


def peak_rate(device: torch.device, precision: str) -> float:
    """FLOP/s of large matrix products, by the faster library."""
    side = 1536 if device.type == "cpu" else 8192
    matrix, times = torch.randn(side, side).to(device, DTYPES[precision]), []
    for product in (torch.matmul, linear if device.type == "cpu" else torch.matmul) * 12:
        started = time.perf_counter()
        with torch.no_grad():
            product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.ndim == 2:
        return f"{(ours == theirs).mean():.1%}"
    return f"{min(99, decibels(ours, theirs)):.0f} dB"


def race(name: str, arguments: argparse.Namespace, peers_rows: list) -> None:
    model = contestants.load(name, arguments.folder, device=arguments.device)
    rate, sizes = peak_rate(model.engine.device, model.precision), races(name, arguments.every_peer)
    first, is_segmenter = next(iter(sizes)), MODELS[name].task == "segment"
    work = contestants.flops(contestants.definition(name, arguments.folder), *first[::-1])
    for size, peers in sizes.items():
        peers = [peer for peer in peers if peer in (arguments.peers or peers)]
        ours, megapixels = measure(name, "ours", size, arguments), math.prod(size) / 1e6
        seconds, label = float(ours["seconds"]), "{}x{}".format(*size)
        floor = work / rate * math.prod(size) / math.prod(first)
        has_floor = size == first if is_segmenter else name != "dehaze-lite"
        share = f"{floor / seconds:.0%} of {rate / 1e9:.0f} GFLOP/s" if has_floor else "-"
        cold, peak = through_cli(name, size, 1, arguments)
        times = f"{seconds:.2f}", f"{seconds / megapixels:.2f}"
        row(name, label, model.precision, *times, share, f"{cold:.1f}", peak)
        for peer in peers:
            own = peer != "nl-means" and not MODELS[name].in_spandrel
            lead = [name, label, f"{peer}, our network" if own else peer]
            lead.append(contestants.precision(peer, arguments.device))
            if not (theirs := measure(name, peer, size, arguments)):
                peers_rows.append([*lead, "failed", *"---"])
                continue
            pace, ratio = theirs["seconds"] / megapixels, theirs["seconds"] / seconds
            wait = "-" if peer in ("eager", "nl-means") else f"{theirs['wait']:.0f}"
            close = "-" if peer == "nl-means" else agreement(ours["pixels"], theirs["pixels"])
            peers_rows.append([*lead, f"{pace:.2f}", f"{ratio:.2f}", wait, close])
    count = FOLDER_FILES["large" if MODELS[name].arch else "lite"]
    cold, peak = through_cli(name, SMALL, count, arguments)
    row(name, f"{count} files of 256x256", model.precision, "-", "-", "-", f"{cold:.1f}", peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--every-peer", action="store_true", help="compile and export at 720p too")
    parser.add_argument("--peers", nargs="+", help="only these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="keeps weights and exports between runs")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        contestant, width, height = arguments.one
        return compete(arguments.models[0], contestant, (int(width), int(height)), arguments)
    print(devices.describe(devices.choose_device(arguments.device)), "torch", torch.__version__)
    Kernels(devices.kernel_precisions())  # compiled once, outside every timing
    header("Model", "Input", "Type", "API, s", "s/MP", "Share of the peak", "CLI, s", "CLI, MB")
    peers_rows: list[list] = []
    with tempfile.TemporaryDirectory() as scratch:
        arguments.folder = arguments.folder or Path(scratch)
        try:
            for name in arguments.models:
                race(name, arguments, peers_rows)
        finally:
            header(
                "Model", "Input", "Peer", "Type", "s/MP", "Ratio", "First result, s", "Agreement"
            )
            for cells in peers_rows:
                row(*cells)


if __name__ == "__main__":
    main()
