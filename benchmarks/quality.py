"""Scores the built-in models with `restore bench`.

    python benchmarks/quality.py FOLDER [TASK...]

FOLDER holds cbsd68/, camvid/ as images/ + labels/, and noise-real/, rain100l/, reside-outdoor/
and gopro/ as input/ + target/. `shake` is made from cbsd68/ by `shaken`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import RESTORE, header, row

import restore_cli
from restore_cli.data.degrade import blur, common

SETS = {
    "denoise": [*(f"cbsd68 --sigma {sigma}" for sigma in (15, 25, 50)), "noise-real"],
    "deblur": ["gopro", "shake"],
    "derain": ["rain100l"],
    "dehaze": ["reside-outdoor"],
}
UNDAMAGED = "cbsd68 --sigma 0 --channel rgb"


def shaken(clean: Path, folder: Path) -> Path:
    """Each photo under a path of its own, in linear light, with noise of sigma 1."""
    for seed, path in enumerate(sorted(clean.iterdir())):
        rng, sharp = np.random.default_rng([99, seed]), restore_cli.read(path).pixels
        light = common.to_linear(common.from_bytes(sharp))
        soft = common.from_linear(cv2.filter2D(light, -1, blur.path_kernel(blur.shake_path(rng))))
        soft = common.to_bytes(soft + rng.normal(0, 1 / 255, soft.shape))
        for side, pixels in (("input", soft), ("target", sharp)):
            inner = pixels[blur.MARGIN : -blur.MARGIN, blur.MARGIN : -blur.MARGIN]
            restore_cli.save(restore_cli.Picture(inner), folder / side / f"{path.stem}.png")
    return folder


def bench(*arguments: object) -> dict:
    command = [*RESTORE, "bench", *arguments, "-m", "lite", "--precision", "fp32", "--json"]
    return json.loads(subprocess.check_output(command))


def main(folder: str, *tasks: str) -> None:
    header("Task", "Test set", "Input PSNR", "PSNR", "SSIM")
    for task in (task for task in SETS if task in tasks or not tasks):
        for case in (*SETS[task], UNDAMAGED):
            name, *flags = case.split()
            with tempfile.TemporaryDirectory() as scratch:
                made = name == "shake" and shaken(Path(folder, "cbsd68"), Path(scratch))
                mean = bench(task, made or Path(folder, name), *flags)["mean"]
            scores = (f"{mean['input_psnr']:.2f}", f"{mean['psnr']:.2f}", f"{mean['ssim']:.4f}")
            row(task, "cbsd68, undamaged" if case == UNDAMAGED else case, *scores)
    if "segment" in tasks or not tasks:
        report = bench("segment", Path(folder, "camvid"))
        scores = report["mean"] | report["class_iou"]
        header(*scores, "s/picture")
        seconds = np.mean([image["seconds"] for image in report["images"]])
        row(*(f"{score:.1f}" for score in scores.values()), f"{seconds:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
