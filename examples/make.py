"""Makes the example pictures and the README's before/after sheet.

python examples/make.py
"""

from pathlib import Path

import cv2
import numpy as np
from skimage import data
from street import street

import restore_cli
from restore_cli.data.degrade import blur, common, rain

HERE = Path(__file__).parent
PANEL = (300, 200)


def noisy(rng: np.random.Generator) -> np.ndarray:
    return data.chelsea() / 255 + rng.normal(0, 25 / 255, (300, 451, 3))


def blurry(_: np.random.Generator) -> np.ndarray:
    along = np.linspace(-1, 1, 64)
    kernel = blur.path_kernel(4 * along + 1j * (2 * along + along**2))
    light = common.to_linear(common.from_bytes(data.astronaut()[:300, :451]))
    return common.from_linear(cv2.filter2D(light, -1, kernel))


def rainy(rng: np.random.Generator) -> np.ndarray:
    streaks = rain.shower(rng, 451, 0.25) + rain.shower(rng, 451, 0.3)
    return data.rocket()[90:390, 95:546] / 255 + streaks[:300, :, None]


def hazy(_: np.random.Generator) -> np.ndarray:
    clear = cv2.resize(data.coffee(), (451, 300), interpolation=cv2.INTER_AREA) / 255
    transmission = np.linspace(0.4, 0.65, 300)[:, None, None]
    return clear * transmission + 0.85 * (1 - transmission)


def cut_out() -> np.ndarray:
    """The cameraman, above himself on a chequered ground."""
    photo = np.dstack([data.camera()] * 3)
    opacity = restore_cli.load("segment", "lite")(photo).matte("person")[..., None] / 255
    squares = 255 - 40 * ((np.indices(photo.shape[:2]) // 14).sum(0)[..., None] % 2)
    both = photo, np.uint8(photo * opacity + squares * (1 - opacity))
    return np.vstack(
        [cv2.resize(p[40:360, :480], PANEL, interpolation=cv2.INTER_AREA) for p in both]
    )


def main() -> None:
    pictures = {"denoise": noisy, "deblur": blurry, "derain": rainy, "dehaze": hazy}
    columns = []
    for task, make in (pictures | {"segment": street}).items():
        before = common.to_bytes(make(np.random.default_rng(1)))
        restore_cli.save(restore_cli.Picture(before), HERE / f"{make.__name__}.png")
        after = restore_cli.load(task, "lite")(before)
        if task == "segment":
            whole = before, after.overlay().pixels
            panels = [cv2.resize(p, PANEL, interpolation=cv2.INTER_AREA) for p in whole]
        else:
            panels = [p[20 : 20 + PANEL[1], 75 : 75 + PANEL[0]] for p in (before, after)]
        columns.append(np.vstack(panels))
    columns.append(cut_out())
    restore_cli.save(restore_cli.Picture(np.hstack(columns)), HERE / "before-after.jpg", quality=92)


if __name__ == "__main__":
    main()
