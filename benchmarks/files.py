"""Times the command line on large files, large folders and a busy machine.

python benchmarks/files.py [CASE...], where a case is the name of one of the functions
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from common import RESTORE, header, picture, row, timed
from PIL import Image

import restore_cli


def denoise(*arguments: object) -> list[object]:
    return [*RESTORE, "denoise", "-q", "--overwrite", *arguments]


def jpeg(name: str, width: int, height: int) -> str:
    Image.fromarray(picture(width, height)).save(name, quality=92)
    return name


def copies(source: str, folder: str, count: int) -> str:
    for index in range(count):
        path = Path(folder, str(index // 1000), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(source).read_bytes())
    return folder


def start() -> None:
    commands = {
        "`restore --help`": [*RESTORE, "--help"],
        "`import torch`": [sys.executable, "-c", "import torch"],
        "a 256x256 JPEG, end to end": denoise(jpeg("small.jpg", 256, 256)),
    }
    for label, command in commands.items():
        row(label, f"{min(timed(*command).seconds for _ in range(3)):.2f} s")


def large() -> None:
    small, big = (timed(*denoise(jpeg("large.jpg", *s))) for s in ((4000, 3000), (12650, 9486)))
    for label, run in (("12", small), ("120", big)):
        row(f"a {label} MP JPEG, end to end", f"{run.seconds:.1f} s, {max(run.megabytes):.0f} MB")
    growth = (max(big.megabytes) - max(small.megabytes)) / (108 * 6)
    row(
        "from 12 to 120 MP",
        f"{big.seconds / small.seconds:.1f}x the time; memory grows by {growth:.2f}x the pixels",
    )


def segment() -> None:
    """A 24 MP photo through a full-size SETR with default-initialised weights, and through lite."""
    import contestants

    command = [*RESTORE, "segment", "-q", "--overwrite", jpeg("24.jpg", 6000, 4000)]
    for label, options in (
        ("SETR", ["--weights", contestants.weights("setr", Path())]),
        ("`lite`", ["-m", "lite"]),
    ):
        run = timed(*command, *options)
        row(f"segmenting 24 MP with {label}", f"{run.seconds:.1f} s, {max(run.megabytes):.0f} MB")


def limit() -> None:
    for size in ("800M", "550M"):
        run = timed(*denoise(jpeg("large.jpg", 4000, 3000), "--max-memory", size))
        row(
            f"12 MP with `--max-memory {size}`", f"{run.seconds:.1f} s, {max(run.megabytes):.0f} MB"
        )


def png() -> None:
    photo = restore_cli.Picture(picture(6000, 4000, sigma=3))
    restore_cli.save(restore_cli.Picture(picture(8, 8)), "large.png")
    started = time.perf_counter()
    restore_cli.save(photo, "large.png")
    row("writing a 24 MP PNG", f"{time.perf_counter() - started:.2f} s")


def neighbours() -> None:
    command = denoise(jpeg("shared.jpg", 4000, 3000))
    alone = timed(*command).seconds
    started = time.perf_counter()
    for process in [subprocess.Popen([*command, "-o", f"{n}.jpg"]) for n in range(2)]:
        process.wait()
    row("two runs at once", f"{(time.perf_counter() - started) / alone:.2f}x the time of one")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            row("beside a busy process", f"{timed(*command).seconds / alone:.2f}x the time alone")
        finally:
            spinner.kill()


def folder() -> None:
    restorer, pixels = restore_cli.load("denoise"), picture(864, 576)
    restorer(pixels)
    before = timeit.timeit(lambda: restorer(pixels), number=25)
    seconds = timed(*denoise(copies(jpeg("half.jpg", 864, 576), "halves", 1000))).seconds
    inference = (before + timeit.timeit(lambda: restorer(pixels), number=25)) / 50 * 1000
    row("1,000 JPEGs of 0.5 MP", f"{seconds:.0f} s, {seconds / inference:.2f}x inference alone")


def tiny() -> None:
    command = denoise(copies(jpeg("tiny.jpg", 16, 16), "tiny", 50_000))
    began, run = time.time(), timed(*command)
    first = os.stat("tiny_denoised/0/0.jpg").st_mtime - began
    early, late = (run.megabytes[int(len(run.megabytes) * share)] for share in (0.1, 0.95))
    row(
        "50,000 JPEGs of 16x16",
        f"first result after {first:.1f} s, all after {run.seconds:.0f} s; "
        f"{early:.0f} MB early, {late:.0f} MB late",
    )


def scoring() -> None:
    """On pictures of CBSD68's number and size."""
    from restore_cli.data import datasets
    from restore_cli.evaluation import protocols
    from restore_cli.evaluation.bench import Benchmark, warm_up

    source = jpeg("clean.jpg", 481, 321)
    dataset = datasets.find(Path(copies(source, "set", 68)))
    bench = Benchmark("denoise", "set", dataset, protocols.choose("denoise", sigma=25))
    restorer = restore_cli.load("denoise", prefer_whole=True, adapt=False)
    warm_up(restorer)
    started = time.perf_counter()
    model = sum(row["seconds"] for row in bench.run("lite", restorer).images)
    rest = (time.perf_counter() - started) / model - 1
    row("`bench`: reading, noise and scoring", f"add {rest:.0%} to the model's {model:.1f} s")
    command = [*RESTORE, "bench", "denoise", "--sigma", "25", "--json"]
    peaks = [
        json.loads(subprocess.check_output([*command, name]))["peak_memory_mb"]
        for name in ("set", copies(source, "larger", 272))
    ]
    row("`bench`: peak memory", "{} MB for 68 pictures, {} MB for 272".format(*peaks))


if __name__ == "__main__":
    cases = {
        f.__name__: f
        for f in (start, large, segment, limit, png, neighbours, folder, tiny, scoring)
    }
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        header("Case", "Result")
        for name in sys.argv[1:] or cases:
            cases[name]()
