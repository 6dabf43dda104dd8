"""Downloads each catalogue model, verifies it, runs it on a damaged photo and reports the gain.

    python benchmarks/published.py [TASK[/NAME]...] [--device NAME] [--pictures FOLDER] [--remove]

The exit status is 1 if a model cannot be had or run, or makes its picture worse.
"""

import argparse
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from common import decibels, header, row
from skimage import data

import restore_cli
from restore_cli.data.degrade import blur, common, noise, rain
from restore_cli.weights import catalog, store
from restore_cli.weights.catalog import Entry


def example(entry: Entry) -> tuple[list[np.ndarray], np.ndarray]:
    """The views that the model is given, damaged in the way it is meant for, and the original."""
    clean, rng = common.from_bytes(data.astronaut()[:384, :384]), np.random.default_rng(1)
    if "gray" in entry.name:
        clean = common.grey(clean)[..., :1]

    def blurred(kernel: np.ndarray) -> np.ndarray:
        return common.from_linear(cv2.filter2D(common.to_linear(clean), -1, kernel / kernel.sum()))

    disc = blur.disc_kernel(4, 0.5)
    if entry.task == "denoise" and entry.score and entry.score.dataset == "SIDD":
        views = [noise.camera(clean, rng)]
    elif entry.task == "denoise":
        sigma = entry.score.sigma if entry.score and entry.score.sigma else 25
        views = [clean + rng.normal(0, sigma / 255, clean.shape)]
    elif "dual-pixel" in entry.name:
        side = np.linspace(-8, 8, len(disc), dtype=np.float32)
        views = [blurred(disc * (0.5 + sign * side).clip(0, 1)) for sign in (1, -1)]
    elif entry.task == "deblur":
        shake = blur.path_kernel(np.linspace(-6, 6, 64) * (1 + 0.4j))
        views = [blurred(disc if "defocus" in entry.name else shake)]
    elif entry.task == "derain":
        views = [clean + rain.shower(rng, len(clean), 0.2)[..., None]]
    else:
        transmission = np.linspace(0.45, 0.7, len(clean))[:, None, None]
        views = [clean * transmission + 0.85 * (1 - transmission)]
    return [common.to_bytes(view) for view in views], common.to_bytes(clean)


def examine(entry: Entry, arguments: argparse.Namespace) -> bool:
    model = restore_cli.load(entry.task, entry.name, device=arguments.device)
    verdict = "built in" if entry.builtin else store.verify(entry)
    exact = restore_cli.load(entry.task, entry.name, device=arguments.device, precision="fp32")
    views, clean = ([data.camera()], None) if entry.task == "segment" else example(entry)
    started = time.perf_counter()
    result = model(*views)
    seconds = f"{time.perf_counter() - started:.1f}"
    if clean is None:
        outcome = ", ".join(f"{c['name']} {c['share']:.0%}" for c in result.found[:4])
        close = f"{(result.labels == exact(*views).labels).mean():.1%}"
        shown, good = result.overlay(), len(result.found) > 1
    else:
        gain = decibels(result, clean) - decibels(views[0], clean)
        outcome, close = f"{gain:+.2f} dB", f"{min(99, decibels(result, exact(*views))):.0f} dB"
        shown, good = restore_cli.Picture(np.hstack([views[0], result])), gain > 0
    if arguments.pictures:
        restore_cli.save(shown, arguments.pictures / f"{entry.task}-{entry.name}.png")
    row(
        entry,
        outcome,
        f"{model.device}, {model.precision}",
        close,
        seconds,
        verdict,
        model.weights_sha256,
    )
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pictures", type=Path, help="write each input beside its result here")
    parser.add_argument("--remove", action="store_true", help="delete what this run downloads")
    arguments, failed = parser.parse_args(), False
    header("Model", "Gain, or classes", "Ran on", "Against fp32", "Seconds", "File", "SHA-256")
    for entry in catalog.entries():
        wanted = not arguments.models or {entry.task, str(entry)} & set(arguments.models)
        if not wanted or entry.is_encoder:
            continue
        was_there = entry.path.exists()
        try:
            failed |= not examine(entry, arguments)
        except restore_cli.RestoreError as error:
            row(entry, f"failed: {error}", *"-----")
            failed = True
        if arguments.remove and entry.sources and not was_there:
            store.remove(entry)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
