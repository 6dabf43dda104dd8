"""Builds the openly licensed training set of the built-in denoiser (see docs/lite.md).

    python recipes/open_data.py CLONES OUTPUT

CLONES holds plain clones of the repositories below. OUTPUT gets `photos` and `phone`.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

# codec-corpus's clic2025 also holds screenshots of games and web pages. These are photos.
CLIC = (
    "0369 097c 0c49 100a 100f 11f2 14ab 1b4a 1cba 22ea 2397 2684 28d2 2a24 2c1f 50d1 6043 "
    "7e49 8bb1 9466 a10a a2a9 aed9 afe3 b51d b939 c809 c951 d1a9 d79d ddcd e0d8 f67f ff32"
)
LEFT_OUT = ("sumac", "dan-cristian-padure-Ep", "gigi-F5", "meritt-thomas-SB", "uriel-soberanes-xa")

# Name, files, scale. JPEGs are reduced until their blocks and their noise are gone.
SOURCES = (
    ("cid22", "codec-corpus/CID22/**/*.png", 1),
    ("clic", "codec-corpus/clic2025/*/*.png", 0.75),
    ("gb82", "gb82-image-set/png/*.png", 1),
    ("screen", "gb82-image-set/sc-png/*.png", 1),
    ("openimages", "taming-transformers/data/open_images_annotations_100/*/*.jpg", 0.6),
    ("dreambooth", "dreambooth/dataset/*/*.jpg", 0.4),
    ("unsplash", "test_files/Unsplash/jpg_original/*.jpg", 0.3),
    ("drawing", "test_files/publicdomainvectors/png_24-bit/150dpi/*.png", 0.25),
)
DETAIL_SIDE = 1024


def photos(clones: Path) -> Iterator[tuple[str, np.ndarray]]:
    for source, pattern, scale in SOURCES:
        paths = [
            path for path in sorted(clones.glob(pattern)) if not path.name.startswith(LEFT_OUT)
        ]
        paths = [path for path in paths if source != "clic" or path.name[:4] in CLIC.split()]
        if not paths:
            sys.exit(f"Nothing matches {clones / pattern}.")
        for number, path in enumerate(paths):
            picture = cv2.imread(str(path))
            assert picture is not None, path
            reduced = cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            yield f"{source}-{number:03}", reduced
            if source == "unsplash":  # a camera's own fine texture, which must not be smoothed
                top, left = ((side - DETAIL_SIDE) // 32 * 16 for side in picture.shape[:2])
                yield f"detail-{number:03}", picture[top:, left:][:DETAIL_SIDE, :DETAIL_SIDE]


def main(clones: Path, output: Path) -> None:
    for folder in ("photos", "phone/input", "phone/target"):
        (output / folder).mkdir(parents=True)
    for name, picture in photos(clones):
        cv2.imwrite(str(output / "photos" / f"{name}.png"), picture)
    for scene in (clones / "TTT_Denoising/test_images/sidd_subset").iterdir():
        for side, prefix in (("input", "NOISY"), ("target", "GT")):
            (path,) = scene.glob(f"{prefix}_*.png")
            shutil.copyfile(path, output / "phone" / side / f"{scene.name}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
