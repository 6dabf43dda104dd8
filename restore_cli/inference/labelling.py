"""One picture's segmentation: resize, slide the window, average the logits, pick the classes."""

import gc
import math
import threading
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.engine import Engine, is_out_of_memory
from restore_cli.errors import ImageError
from restore_cli.images import Picture, feed
from restore_cli.inference import scene, tiling
from restore_cli.inference.tiling import Box, Plan
from restore_cli.models.base import Framing, SegmentationNetwork
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.system import workers

BLOCK_SIDE = 256
BATCH_ON_A_GPU = 8
SIDE_BY_SIDE_BYTES = 700 << 20


class Labelling:
    """Several views (scales and mirrorings) are averaged as probabilities, as in the paper."""

    def __init__(
        self,
        engine: Engine,
        framing: Framing,
        *,
        scales: Sequence[float] = (1.0,),
        flip: bool = False,
    ) -> None:
        assert isinstance(engine.network, SegmentationNetwork)
        self.engine, self.framing, self.count = engine, framing, len(engine.network.classes)
        self.views = list(product(scales, (False, True)[: 1 + flip]))

    def working_bytes(self, height: int, width: int) -> int:
        shape = self.framing.fit(height, width, max(scale for scale, _ in self.views))
        plan = self._plan(*shape)
        window = math.prod(plan.tile_shape) * self.engine.bytes_per_pixel
        return 4 * self.count * math.prod(shape) + window * plan.together

    def run(self, picture: Picture, on_progress: Callable[[float, int], None]) -> np.ndarray:
        """Uint8 (H, W) class indices."""
        size = picture.size[::-1]
        shapes = [self.framing.fit(*size, scale) for scale, _ in self.views]
        total, done = sum(len(self._plan(*shape).boxes) for shape in shapes), 0.0
        lock = threading.Lock()

        def advance(windows: float) -> None:
            nonlocal done
            with lock:
                done += windows
                on_progress(min(done, total), total)

        def look(shape: tuple[int, int], mirrored: bool) -> Tensor:
            given = feed.for_labelling(picture, *shape, smooth=self.framing.smooth)
            return self.logits(to_bchw(torch.from_numpy(given)[None]), mirrored, advance)

        self.engine.room(self.working_bytes(*size) + 2 * picture.pixels.nbytes)  # or it raises
        advance(0)
        with torch.inference_mode():
            if len(self.views) == 1:
                return _pick(look(shapes[0], False), size)
            usual = self.framing.fit(*size)
            chances = torch.zeros(1, self.count, *usual)
            for shape, (_, mirrored) in zip(shapes, self.views, strict=True):
                _add_chances(chances, look(shape, mirrored))
            return _pick(chances, size)

    def _plan(self, height: int, width: int) -> Plan:
        window = self.framing.window or max(height, width)
        rows, columns = (tiling.strided(n, window, self.framing.stride) for n in (height, width))
        each = rows[0].stop * columns[0].stop * self.engine.bytes_per_pixel
        together = BATCH_ON_A_GPU if self.engine.batches_tiles else SIDE_BY_SIDE_BYTES // each
        together = min(together, self.engine.room() // each, len(rows) * len(columns))
        return Plan(rows, columns, max(1, together))

    def logits(
        self,
        image: Tensor,
        mirrored: bool = False,
        advance: Callable[[float], None] = lambda _: None,
    ) -> Tensor:
        """(1, 3, H, W) -> (1, classes, H, W), the mean of the windows that cover each pixel."""
        plan = self._plan(*image.shape[2:])
        # Many views are the one case where the canvas could outgrow the weights.
        dtype = torch.float32 if len(self.views) == 1 else torch.float16
        canvas = to_bchw(torch.empty(1, *image.shape[2:], self.count, dtype=dtype))

        def slide(indices: range, on_advance: Callable[[float], None]) -> None:
            boxes = [plan.boxes[index] for index in indices]
            if mirrored:  # the windows start from the other side
                width = image.shape[3]
                boxes = [Box(r, slice(width - c.stop, width - c.start)) for r, c in boxes]
            batch = torch.cat([image[:, :, *box] for box in boxes])
            results = self.engine.run(batch.flip(3) if mirrored else batch, on_advance)
            with lock:
                for box, logits in zip(boxes, results, strict=True):
                    canvas[0, :, *box] += logits.flip(2) if mirrored else logits
                    covered[box] += 1

        together, lock = plan.together, threading.Lock()
        while True:
            canvas.zero_()
            covered = torch.zeros(image.shape[2:], dtype=dtype)
            try:
                self.engine.spread(slide, len(plan.boxes), together, advance)
                return canvas.div_(covered) if len(plan.boxes) > 1 else canvas
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if together == 1:
                    raise ImageError("out of memory, even with one window at a time") from None
            gc.collect()  # the error's traceback holds the failed attempt's tensors
            together //= 2


def _blocks(height: int, width: int) -> list[Box]:
    rows, columns = (
        [slice(start, min(start + BLOCK_SIDE, n)) for start in range(0, n, BLOCK_SIDE)]
        for n in (height, width)
    )
    return [Box(*pair) for pair in product(rows, columns)]


def _add_chances(chances: Tensor, logits: Tensor) -> None:
    shape = chances.shape[2], chances.shape[3]

    def add(box: Box) -> None:
        chances[:, :, *box] += scene.Overview(logits, shape).enlarged(box).softmax(1)

    workers.run(add, _blocks(*shape))


def _pick(scores: Tensor, shape: tuple[int, int]) -> np.ndarray:
    """The argmax of `scores` enlarged bilinearly, block by block, so that no class ever has a
    plane of the picture's size."""
    labels = np.empty(shape, np.uint8)
    overview = scene.Overview(scores, shape)

    def pick(box: Box) -> None:
        down, near, across = overview.factors(box)
        if near[0, 0].numel() >= labels[box].size:
            enlarged = near if scores.shape[2:] == shape else down @ near @ across
            labels[box] = to_bhwc(enlarged)[0].numpy().argmax(2)
            return
        rivals = _rivals(near)
        enlarged = to_bhwc(down @ near[:, rivals] @ across)
        labels[box] = rivals.numpy()[enlarged[0].numpy().argmax(2)]

    workers.run(pick, _blocks(*shape))
    return labels


def _rivals(scores: Tensor) -> Tensor:
    """The classes that can win somewhere between these samples. Between four of them a score lies
    within their range, so a class whose best is below another's worst is out."""
    corners = min(2, scores.shape[2]), min(2, scores.shape[3])
    best, worst = F.max_pool2d(scores, corners, 1), -F.max_pool2d(-scores, corners, 1)
    return (best >= worst.amax(1, keepdim=True)).any(dim=(0, 2, 3)).nonzero()[:, 0]
