"""One picture's segmentation: resize, slide the window, average the logits, pick the classes."""

import math
import threading
from itertools import product
from typing import cast

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.engine import Engine
from restore_cli.images import Picture
from restore_cli.images.feed import Feed
from restore_cli.inference import tiling
from restore_cli.inference.loop import OnAdvance, OnProgress, Progress, TileLoop
from restore_cli.inference.overview import Overview
from restore_cli.inference.restoring import Options
from restore_cli.inference.tiling import Box, Plan
from restore_cli.masks import classes as class_lists
from restore_cli.masks import edges
from restore_cli.masks.segmentation import Segmentation
from restore_cli.models.base import Framing, SegmentationNetwork
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.system import workers

SIDE_BY_SIDE_BYTES = 700 << 20


class SegmentationPipeline:
    """The plan for one picture, ready to `run`.

    Several views (scales and mirrorings) are averaged as probabilities, as in the paper.
    """

    def __init__(
        self, engine: Engine, framing: Framing, options: Options, model: str, picture: Picture
    ) -> None:
        self.engine, self.framing, self.adapt = engine, framing, options.adapt
        self.model, self.picture = model, picture
        shapes = [framing.fit(*picture.size[::-1], scale) for scale in options.scales]
        self.views = list(product(shapes, (False, True) if options.flip else (False,)))
        self.plans = [plan_windows(engine, framing, shape) for shape, _ in self.views]
        canvas = 4 * len(engine.network.classes) * max(map(math.prod, shapes))
        self.working_bytes = canvas + max(p.pixels for p in self.plans) * engine.bytes_per_pixel
        engine.room(self.working_bytes + 2 * picture.pixels.nbytes)  # raises if there is none

    @torch.inference_mode()
    def run(self, on_progress: OnProgress | None = None) -> Segmentation:
        feed = Feed.of(self.picture, adapt=self.adapt)
        network = cast(SegmentationNetwork, self.engine.network)
        progress = Progress(self.plans, on_progress)

        def logits(view: int, dtype: torch.dtype) -> Tensor:
            shape, mirrored = self.views[view]
            pixels = feed.for_segmenting(*shape, smooth=self.framing.smooth)
            image = to_bchw(torch.from_numpy(pixels)[None])
            windows = SlidingWindow(self.engine, self.plans[view], image, mirrored, dtype)
            return windows.logits(progress)

        if len(self.views) == 1:
            scores = logits(0, torch.float32)
        else:  # the one case where the canvas could outgrow the weights
            scores = torch.zeros(1, len(network.classes), *self.framing.fit(*feed.shape))
            for view in range(len(self.views)):
                _add_probabilities(scores, logits(view, torch.float16))
        if network.refined:
            scores = F.avg_pool2d(scores, 2, ceil_mode=True)  # the decoder's own size
            chances = scores.softmax(1) if len(self.views) == 1 else scores / len(self.views)
            labels = edges.refined_labels(chances[0].contiguous().numpy(), feed)
        else:
            labels = pick_labels(scores, feed.shape)
        classes, known = class_lists.numbered(network.classes, network.numbering)
        labels = cv2.LUT(labels, np.resize(np.array([*known], np.uint8), 256))
        return Segmentation(labels, classes, known, self.model, self.picture)


def plan_windows(engine: Engine, framing: Framing, shape: tuple[int, int]) -> Plan:
    rows, columns = (tiling.strided(n, framing.window or n, framing.stride) for n in shape)
    memory = engine.room() if engine.batches_tiles else min(engine.room(), SIDE_BY_SIDE_BYTES)
    return Plan.fitting(rows, columns, memory // engine.bytes_per_pixel)


class SlidingWindow(TileLoop):
    def __init__(
        self, engine: Engine, plan: Plan, image: Tensor, mirrored: bool, dtype: torch.dtype
    ) -> None:
        super().__init__(engine, plan)
        self.image, self.mirrored, self.dtype = image, mirrored, dtype
        self._lock = threading.Lock()

    def logits(self, progress: Progress) -> Tensor:
        """(1, classes, H, W): the mean of the windows that cover each pixel."""
        self.run(progress)
        return self._sum.div_(self._count) if len(self.plan.boxes) > 1 else self._sum

    def start(self) -> None:
        shape, classes = self.image.shape[2:], len(self.engine.network.classes)
        self._sum = to_bchw(torch.zeros(1, *shape, classes, dtype=self.dtype))
        self._count = torch.zeros(shape, dtype=self.dtype)

    def process(self, indices: range, on_advance: OnAdvance) -> None:
        boxes = [self.plan.boxes[index] for index in indices]
        if self.mirrored:  # the windows start from the other side
            width = self.image.shape[3]
            boxes = [Box(r, slice(width - c.stop, width - c.start)) for r, c in boxes]
        batch = torch.cat([self.image[:, :, *box] for box in boxes])
        results = self.engine.run(batch.flip(3) if self.mirrored else batch, on_advance)
        with self._lock:
            for box, logits in zip(boxes, results, strict=True):
                self._sum[0, :, *box] += logits.flip(2) if self.mirrored else logits
                self._count[box] += 1


def _blocks(height: int, width: int) -> list[Box]:
    return [Box(*block) for block in edges.blocks(height, width)]


def _add_probabilities(total: Tensor, logits: Tensor) -> None:
    shape = total.shape[2], total.shape[3]

    def add(box: Box) -> None:
        total[:, :, *box] += Overview(logits, shape).enlarged(box).softmax(1)

    workers.run(add, _blocks(*shape))


def pick_labels(scores: Tensor, shape: tuple[int, int]) -> np.ndarray:
    """The argmax of `scores` enlarged bilinearly, block by block, so that no class ever has a
    plane of the picture's size."""
    labels = np.empty(shape, np.uint8)
    overview = Overview(scores, shape)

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
