"""Learning to restore: growing patches, the losses, and PSNR."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from restore_cli.models.base import Network
from restore_cli.models.layers.layout import to_bchw
from restore_cli.system import workers
from restore_cli.training.objective import map_on
from restore_cli.training.prefetch import Prefetcher
from restore_cli.training.recipe import PRESETS, Recipe
from restore_cli.training.samples import Sample, Samples
from restore_cli.training.splits import Splits

# Progressive learning: from this share of the budget on, the patch side grows by this factor.
STAGES = ((0.0, 1.0), (0.6, 1.5), (0.85, 2.0))
DRAFT_SHARE, DRAFT_BATCH_FACTOR = 0.4, 4
MOST_PROCESSES = 8
ERROR_FLOOR = 1e-4  # below this squared error (40 dB), a sample's pull stops growing

LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "l1": lambda error: error.abs().mean((1, 2, 3)),
    "charbonnier": lambda error: (error.square() + 1e-6).sqrt().mean((1, 2, 3)),
    "psnr": lambda error: (error.square().mean((1, 2, 3)) + ERROR_FLOOR).log(),
}


class RestorationObjective:
    metric = "psnr"

    def __init__(
        self, recipe: Recipe, splits: Splits, network: Network, device: torch.device
    ) -> None:
        self.recipe, self.network, self.device = recipe, network, device
        preset = PRESETS[recipe.task]
        self.patch, self.size = recipe.patch or preset.patch, recipe.batch or preset.batch
        samples = Samples(recipe, splits, self.patch)
        self.validation = samples.validation(2 * self.patch)
        self.summary = "{} clean photos and {} pairs".format(*map(len, samples.training))
        processes = 0 if device.type == "cpu" else min(MOST_PROCESSES, workers.count() - 1)
        self.samples = Prefetcher(samples, processes)

    def batch(self, step: int, done: float) -> list[Sample]:
        growth = max(g for start, g in STAGES if done >= start) if self.recipe.progressive else 1
        size = math.ceil(self.size / growth**2) * (DRAFT_BATCH_FACTOR if self._draft(done) else 1)
        return self.samples.batch(step, int(self.patch * growth), size)

    def loss(self, samples: Sequence[Sample], done: float) -> Tensor:
        damaged, target = self._tensors(samples)
        predict = self._draft(done) or self.network
        return LOSSES[self.recipe.loss](predict(damaged) - target).sum()

    def score(self, network: Network) -> float:
        return self._psnr(network)

    def baseline(self) -> float:
        return self._psnr(lambda damaged: damaged)

    def _draft(self, done: float) -> Callable[[Tensor], Tensor] | None:
        """A new network's first stage, while it is trained alone."""
        early = done < DRAFT_SHARE and not self.recipe.start
        return self.network.draft if early and self.network.has_draft else None

    def _tensors(self, samples: Sequence[Sample]) -> list[Tensor]:
        sides = (torch.from_numpy(np.stack(side)) for side in zip(*samples, strict=True))
        batches = [to_bchw(side).to(self.device) for side in sides]
        is_grey = self.network.in_channels == 1
        return [batch.mean(1, keepdim=True) for batch in batches] if is_grey else batches

    def _psnr(self, restore: Callable[[Tensor], Tensor]) -> float:
        """The mean, with the floor that keeps undamaged samples from deciding it."""

        def psnr(sample: Sample) -> float:
            damaged, target = self._tensors([sample])
            error = (restore(damaged).clamp(0, 1) - target).square().mean()
            return float(-10 * (error + ERROR_FLOOR / 10).log10())

        with torch.no_grad():
            return float(np.mean(map_on(self.device, psnr, self.validation)))
