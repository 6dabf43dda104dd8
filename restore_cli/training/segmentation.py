"""Learning to segment: a decoder on the remembered features of a frozen encoder."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor

from restore_cli import images
from restore_cli.data import annotations
from restore_cli.data.pairing import Pair
from restore_cli.engine import Engine
from restore_cli.evaluation import metrics
from restore_cli.images.feed import Feed
from restore_cli.masks.classes import IGNORED, split_partial
from restore_cli.models.base import Network
from restore_cli.models.layers.layout import to_bchw, to_bhwc
from restore_cli.models.layers.vit import STRIDE
from restore_cli.models.lite.segment import LiteSegmenter
from restore_cli.system import machine
from restore_cli.training.objective import map_on
from restore_cli.training.recipe import PRESETS, Recipe
from restore_cli.training.splits import Splits

VIEW_BYTES = 5 << 20
VIEWS = 4  # of each picture: the whole, then zoomed ones in another light, every other one mirrored
VIEW_EVERY = 0.1  # the share of the budget after which one more joins in
DROPPED_FEATURES = 0.15


class View(NamedTuple):
    """(C, H, W) maps of one picture or a part of it."""

    pixels: Tensor
    features: Tensor
    labels: Tensor


def _relit(pixels: Tensor, rng: Generator) -> Tensor:
    """With another exposure, contrast and white balance."""
    gains = np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.05, (3, 1, 1)), dtype=np.float32)
    return (pixels ** np.exp(rng.normal(0, 0.2)) * torch.from_numpy(gains)).clamp(0, 1)


class SegmentationObjective:
    """The encoder costs ten times what the decoder does, so it sees each picture a few times."""

    metric = "miou"

    def __init__(
        self,
        recipe: Recipe,
        splits: Splits,
        network: LiteSegmenter,
        encoder: Network,
        device: torch.device,
    ) -> None:
        self.recipe, self.network, self.device = recipe, network, device
        self.encoder = Engine(encoder, device, "fp32", lambda: str(network.encoder_name))
        plain, partial = split_partial(splits.datasets[0].classes or ())
        self.listed = (*plain, *partial)
        self.allowed = torch.zeros(IGNORED + 1, len(plain), device=device)
        """For each label, which classes it allows. An ignored pixel may be of any."""
        self.allowed[IGNORED] = 1
        for label, members in enumerate([*range(len(plain)), *partial.values()]):
            self.allowed[label, members] = 1
        self.sources = {pair: found for found in splits.datasets for pair in found.pairs}
        for pair in self.sources:  # a bad file is better met now than in an hour
            self._read(pair)
        self.training, self.held_back = splits.training, splits.validation
        self.summary = f"{len(self.training)} pictures with {len(network.classes)} classes"
        self.view = lru_cache(max(8, machine.free_memory() // 2 // VIEW_BYTES))(self._view)
        preset = PRESETS[recipe.task]
        self.tokens = (recipe.patch or preset.patch) // STRIDE
        self.size = recipe.batch or preset.batch

    def batch(self, step: int, done: float) -> list[View]:
        rng = default_rng([self.recipe.seed, 0, step])
        kinds = min(1 if self.recipe.single_view else VIEWS, 1 + int(done / VIEW_EVERY))
        choices = [
            (self.training[rng.integers(len(self.training))], int(rng.random() * kinds))
            for _ in range(self.size)
        ]
        views = map_on(self.device, lambda choice: self.view(*choice), choices)
        side = min(self.tokens, *(n for view in views for n in view.features.shape[1:]))
        return [self._varied(view, side, rng) for view in views]

    def loss(self, samples: Sequence[View], done: float) -> Tensor:
        """Cross-entropy, and a soft IoU that makes the small classes count.

        A partial label asks only that the classes it allows share all of the probability.
        """
        logits, labels = self._predict(self.network, samples)
        logits, labels = to_bhwc(logits).flatten(0, 2), labels.flatten()
        chances, allowed = logits.softmax(1), self.allowed[labels]
        right, is_plain = chances * allowed, (labels < logits.shape[1]).float()
        entropy = -(right.sum(1) + 1e-12).log().sum() / (labels != IGNORED).sum().clamp_min(1)
        with torch.autocast(self.device.type, enabled=False):
            area, shared = is_plain @ allowed, is_plain @ right
        iou = shared / (area + (chances - right).sum(0) + 1)
        return len(samples) * (
            entropy + ((1 - iou) * (area > 0)).sum() / (area > 0).sum().clamp_min(1)
        )

    def score(self, network: LiteSegmenter) -> float:
        def confusion(pair: Pair) -> np.ndarray:
            view = self.view(pair, 0)
            logits, labels = self._predict(network, [view._replace(pixels=view.pixels / 255)])
            labels[labels >= logits.shape[1]] = IGNORED
            both = (x.cpu().numpy() for x in (logits.argmax(1), labels))
            return metrics.confusion(*both, count=len(self.network.classes))

        with torch.no_grad():
            return metrics.mean_iou(np.sum(map_on(self.device, confusion, self.held_back), axis=0))

    def baseline(self) -> float:
        return 0.0

    def _predict(self, network: LiteSegmenter, samples: Sequence[View]) -> tuple[Tensor, Tensor]:
        """Logits and labels, at half the size of the pixels."""
        pixels, features, labels = (
            torch.stack(maps).to(self.device) for maps in zip(*samples, strict=True)
        )
        features = features.to(torch.float32, memory_format=torch.channels_last)
        return network.decode(pixels, features), labels[:, 0].long()

    def _read(self, pair: Pair) -> tuple[images.Picture, np.ndarray]:
        assert pair.input
        picture, source = images.read_named(pair.input), self.sources[pair]
        labels = annotations.read(pair.target, self.listed, source.ignored)
        annotations.check_size(pair.input, picture.pixels, pair.target, labels)
        return picture, labels

    def _view(self, pair: Pair, kind: int) -> View:
        picture, labels = self._read(pair)
        rng = default_rng([self.recipe.seed, 1 + kind, *pair.name.encode(errors="replace")])
        if kind:
            extent = np.array(labels.shape)
            window = np.ceil(extent * rng.uniform(0.65, 1)).astype(int)
            top, left = rng.integers(0, extent - window + 1)
            part = np.s_[top : top + window[0], left : left + window[1]]
            way = -1 if kind % 2 else 1
            picture = images.Picture(picture.pixels[part][:, ::way])
            labels = labels[part][:, ::way]
        shape = self.network.framing.fit(*labels.shape)
        shape = min(shape, labels.shape) if self.recipe.single_view else shape
        size = [-(-n // STRIDE) * STRIDE for n in shape]
        given = Feed.of(picture).for_segmenting(*size, smooth=True)
        pixels = to_bchw(torch.from_numpy(given)[None])
        pixels = _relit(pixels, rng) if kind else pixels
        halved = size[1] // 2, size[0] // 2
        labels = cv2.resize(labels, halved, interpolation=cv2.INTER_NEAREST_EXACT)
        features = self.encoder.run(pixels)[0].half()
        return View((pixels[0] * 255).round().byte(), features, torch.from_numpy(labels)[None])

    def _varied(self, view: View, side: int, rng: Generator) -> View:
        """A square of `side` tokens, perhaps mirrored, in another light, less some features."""
        top, left = (rng.integers(n - side + 1) for n in view.features.shape[1:])
        maps = [
            x[:, top * n : (top + side) * n, left * n : (left + side) * n]
            for x, n in zip(view, (STRIDE, 1, STRIDE // 2), strict=True)
        ]
        pixels, features, labels = (x.flip(2) for x in maps) if rng.random() < 0.5 else maps
        pixels = _relit(pixels / 255, rng)
        kept = (rng.random((len(features), 1, 1)) > DROPPED_FEATURES) / (1 - DROPPED_FEATURES)
        return View(pixels, features * torch.from_numpy(kept).float(), labels)
