"""Times restore and its peers side by side, on the same weights and pictures.

    python benchmarks/peers.py [lite] [restormer] [uformer] [taylorformer] [deformable]

Each contestant runs in a process of its own. A time is the best of a few runs, or a single run
if that takes over ten seconds.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from common import decibels, header, picture, row

import restore_cli
from restore_cli import machine, models, workers
from restore_cli.models.cells import map_cells
from restore_cli.models.deformable import deformable_depthwise

KEPT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "2147483647"}
NETWORKS = {
    "restormer": ("restormer", {"norm_bias": False}),
    "uformer": ("uformer", {}),
    "taylorformer": ("mb_taylorformer", {}),
}
# race: (width, height, peers) for each size
RACES = {
    "lite": [(481, 321, ["nl-means"]), (1280, 720, ["nl-means"]), (4000, 3000, ["nl-means"])],
    "restormer": [(256, 256, ["spandrel", "onnxruntime", "openvino"]), (512, 384, ["spandrel"])],
    "uformer": [(512, 512, ["spandrel"]), (1280, 720, ["spandrel"])],
    "taylorformer": [(256, 256, ["our-restormer"]), (512, 384, ["our-restormer"])],
    "deformable": [(256, 256, ["torchvision"])],
}
Run = Callable[[], np.ndarray]


def weights(name: str, folder: Path) -> Path:
    """Default-initialised weights in the published layout."""
    if not (path := folder / f"{name}.pth").exists():
        torch.manual_seed(0)
        torch.save(models.build(*NETWORKS[name]).state_dict(), path)
    return path


def to_batch(pixels: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).contiguous()


def to_pixels(batch: np.ndarray | torch.Tensor) -> np.ndarray:
    return (np.asarray(batch)[0].transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8)


def spandrel_model(name: str, folder: Path):
    import spandrel
    import spandrel_extra_arches

    spandrel_extra_arches.install()
    return spandrel.ModelLoader().load_from_file(weights(name, folder)).eval()


def exported(name: str, pixels: np.ndarray, folder: Path) -> str:
    if not (path := folder / f"{name}-{pixels.shape[1]}x{len(pixels)}.onnx").exists():
        with torch.no_grad():
            network = spandrel_model(name, folder).model
            torch.onnx.export(network, (to_batch(pixels),), path, dynamo=False, input_names=["x"])
    return str(path)


def deformable(contestant: str, pixels: np.ndarray) -> Run:
    """The layer alone, at the width of MB-TaylorFormer's last level."""
    torch.manual_seed(0)
    x, offsets = (torch.randn(1, channels, *pixels.shape[:2]) for channels in (48, 18))
    weight = torch.randn(48, 1, 3, 3) / 9
    if contestant == "torchvision":
        from torchvision.ops import deform_conv2d

        return lambda: to_pixels(deform_conv2d(x, offsets.clamp(-3, 3), weight, padding=1)[:, :3])
    maps = [t.contiguous(memory_format=torch.channels_last) for t in (x, offsets)]

    def layer(_: int) -> torch.Tensor:
        return map_cells(lambda *m: deformable_depthwise(*m, weight, 3), *maps, halo=4, side=128)

    machine.keep_freed_memory()
    return lambda: to_pixels(workers.run(layer, [0])[0][:, :3])


def prepare(race: str, contestant: str, pixels: np.ndarray, folder: Path) -> Run:
    if race == "deformable":
        return deformable(contestant, pixels)
    if contestant == "nl-means":
        return lambda: cv2.fastNlMeansDenoisingColored(pixels, None, 10, 10, 7, 21)
    if contestant == "spandrel":
        model = spandrel_model(race, folder)
        return lambda: to_pixels(model(to_batch(pixels)))
    if contestant == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(exported(race, pixels, folder))
        return lambda: to_pixels(session.run(None, {"x": to_batch(pixels).numpy()})[0])
    if contestant == "openvino":
        sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports its use
        import openvino

        compiled = openvino.Core().compile_model(exported(race, pixels, folder), "CPU")
        return lambda: to_pixels(compiled(to_batch(pixels).numpy())[0])
    name = "restormer" if contestant == "our-restormer" else race
    restorer = restore_cli.load(
        "denoise", weights=None if name == "lite" else weights(name, folder)
    )
    return lambda: restorer(pixels)


def compete(race: str, contestant: str, width: int, height: int, folder: Path) -> None:
    run = prepare(race, contestant, picture(width, height), folder)
    times = []
    with torch.no_grad():
        while sum(times) < 3 or (len(times) < 2 and sum(times) < 10):
            started = time.perf_counter()
            result = run()
            times.append(time.perf_counter() - started)
    np.savez(folder / "result.npz", seconds=min(times), pixels=result)


def measure(race: str, contestant: str, width: int, height: int, folder: Path) -> dict:
    command = [
        sys.executable,
        __file__,
        "--folder",
        folder,
        "--one",
        race,
        contestant,
        width,
        height,
    ]
    extra = {} if contestant in ("ours", "our-restormer") else KEPT_ALLOCATOR
    subprocess.run(list(map(str, command)), env=os.environ | extra, check=True)
    return dict(np.load(folder / "result.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--folder", type=Path, help="keeps weights and exports between runs")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        race, contestant, width, height = arguments.one
        return compete(race, contestant, int(width), int(height), arguments.folder)
    header("Model", "Size", "Ours, s/MP", "Peer", "Peer, s/MP", "Ratio", "Agreement")
    with tempfile.TemporaryDirectory() as scratch:
        for race in arguments.races:
            for *size, peers in RACES[race]:
                ours = measure(race, "ours", *size, arguments.folder or Path(scratch))
                for peer in peers:
                    theirs = measure(race, peer, *size, arguments.folder or Path(scratch))
                    pace = [f"{r['seconds'] / math.prod(size) * 1e6:.2f}" for r in (ours, theirs)]
                    ratio = f"{theirs['seconds'] / ours['seconds']:.2f}"
                    same_maths = peer not in ("nl-means", "our-restormer")
                    close = f"{min(99, decibels(ours['pixels'], theirs['pixels'])):.0f} dB"
                    label = "{}x{}".format(*size)
                    row(race, label, pace[0], peer, pace[1], ratio, close if same_maths else "-")


if __name__ == "__main__":
    main()
