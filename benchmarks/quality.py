"""Scores the built-in models, or a weights file, with `restore bench`.

    python benchmarks/quality.py FOLDER [TASK...] [--weights FILE]

FOLDER holds the clean pictures of cbsd68/, bsd68/, live1/, camera/ and screenshots/; camvid/ as
images/ + labels/; and sidd/, noise-real/, rain100l/, reside-outdoor/ and gopro/ as input/ +
target/. The sets in `MADE` are made from the clean ones.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from common import RESTORE, header, row

import restore_cli
from restore_cli.data.degrade import blur, common

SETS = {
    "denoise": [
        "sidd --protocol sidd",
        "noise-real",
        *(f"cbsd68 --sigma {sigma}" for sigma in (15, 25, 50)),
        "bsd68 --sigma 25",
        "live1-jpeg20",
        "camera --sigma 0",
        "screenshots --sigma 0",
    ],
    "deblur": ["gopro", "shake"],
    "derain": ["rain100l"],
    "dehaze": ["reside-outdoor"],
}
UNDAMAGED = "cbsd68 --sigma 0 --channel rgb"

Damage = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def shaken(sharp: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Under a path of its own, in linear light, with noise of sigma 1."""
    rng, inner = np.random.default_rng([99, seed]), slice(blur.MARGIN, -blur.MARGIN)
    light = common.to_linear(common.from_bytes(sharp))
    soft = common.from_linear(cv2.filter2D(light, -1, blur.path_kernel(blur.shake_path(rng))))
    soft = common.to_bytes(soft + rng.normal(0, 1 / 255, soft.shape))
    return soft[inner, inner], sharp[inner, inner]


def compressed(clean: np.ndarray, _: int) -> tuple[np.ndarray, np.ndarray]:
    encoded = cv2.imencode(".jpg", clean[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 20])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), clean


MADE: dict[str, tuple[str, Damage]] = {
    "shake": ("cbsd68", shaken),
    "live1-jpeg20": ("live1", compressed),
}


def locate(name: str, folder: Path, scratch: Path) -> Path:
    if name not in MADE:
        return folder / name
    source, damage = MADE[name]
    for seed, path in enumerate(sorted((folder / source).iterdir())):
        pair = damage(restore_cli.read(path).pixels, seed)
        for side, pixels in zip(("input", "target"), pair, strict=True):
            restore_cli.save(restore_cli.Picture(pixels), scratch / side / f"{path.stem}.png")
    return scratch


def main(folder: Path, tasks: list[str], weights: Path | None) -> None:
    def bench(*arguments: object, name: str = "lite") -> dict:
        model = ("--weights", weights) if weights else ("-m", name)
        command = [*RESTORE, "bench", *arguments, *model, "--precision", "fp32", "--json", "-q"]
        return json.loads(subprocess.check_output(command))

    header("Task", "Test set", "Input PSNR", "PSNR", "SSIM", "Lowest PSNR")
    for task in (task for task in SETS if task in tasks or not tasks):
        for case in (*SETS[task], UNDAMAGED):
            name, *flags = case.split()
            with tempfile.TemporaryDirectory() as scratch:
                report = bench(task, locate(name, folder, Path(scratch)), *flags)
            mean, lowest = report["mean"], min(image["psnr"] for image in report["images"])
            scores = (f"{mean['input_psnr']:.2f}", f"{mean['psnr']:.2f}", f"{mean['ssim']:.4f}")
            row(task, "cbsd68, undamaged" if case == UNDAMAGED else case, *scores, f"{lowest:.2f}")
    if "segment" in tasks or not tasks:
        report = bench("segment", folder / "camvid", name="lite-street")
        scores = report["mean"] | report["class_iou"]
        header(*scores, "s/picture")
        seconds = np.mean([image["seconds"] for image in report["images"]])
        row(*(f"{score:.1f}" for score in scores.values()), f"{seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--weights", type=Path)
    main(**vars(parser.parse_args()))
