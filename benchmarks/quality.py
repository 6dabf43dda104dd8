"""Scores the built-in models with `restore bench`.

    python benchmarks/quality.py FOLDER [TASK...]

FOLDER holds cbsd68/, and noise-real/, rain100l/, reside-outdoor/ and gopro/ as input/ + target/.
"""

import json
import subprocess
import sys
from pathlib import Path

from common import header, row

SETS = {
    "denoise": [*(f"cbsd68 --sigma {sigma}" for sigma in (15, 25, 50)), "noise-real"],
    "deblur": ["gopro"],
    "derain": ["rain100l"],
    "dehaze": ["reside-outdoor"],
}
UNDAMAGED = "cbsd68 --sigma 0 --channel rgb"


def main(folder: str, *tasks: str) -> None:
    header("Task", "Test set", "Input PSNR", "PSNR", "SSIM")
    for task in tasks or SETS:
        for case in (*SETS[task], UNDAMAGED):
            name, *flags = case.split()
            command = ["bench", task, Path(folder, name), *flags, "-m", "lite", "--json"]
            report = subprocess.check_output([sys.executable, "-m", "restore_cli", *command])
            mean = json.loads(report)["mean"]
            scores = (f"{mean['input_psnr']:.2f}", f"{mean['psnr']:.2f}", f"{mean['ssim']:.4f}")
            row(task, "cbsd68, undamaged" if case == UNDAMAGED else case, *scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
