"""A network on a device, in a precision."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from restore_cli import workers
from restore_cli.engine import devices
from restore_cli.engine.batching import SharedBatches
from restore_cli.engine.precision import DTYPES, agreement, is_close_enough, probes
from restore_cli.errors import ImageError, UsageError, suggest
from restore_cli.models.base import Block, Network, freeze

GPU_MEMORY_FACTOR = 4  # a GPU works on whole maps, not cells


class Engine:
    """Float32 batches on the CPU in, float32 batches on the CPU out. Takes over the network."""

    def __init__(
        self, network: Network, device: torch.device, precision: str, weights_id: Callable[[], str]
    ) -> None:
        if precision != "auto" and precision not in DTYPES:
            hint = suggest(precision, ["auto", *DTYPES])
            raise UsageError(f"There is no precision '{precision}'. {hint}")
        self.device = device
        # MPS is not safe to call from two threads, and cuDNN's flags are global.
        self._turn: Any = contextlib.nullcontext() if device.type == "cpu" else threading.Lock()
        self.network = self._fast = self._ready(network, "fp32")
        self.precision = "fp32"
        for name in devices.native_precisions(device) if precision == "auto" else [precision]:
            candidate = self._ready(copy.deepcopy(network), name) if name != "fp32" else network
            if precision != "auto" or self._passes(candidate, name, weights_id()):
                self._fast, self.precision = candidate, name
                break
        self._local = threading.local()
        blocks = [module for module in self._fast.modules() if isinstance(module, Block)]
        for block in blocks if len(blocks) > 8 else ():
            block.register_forward_hook(lambda *_: self._tick(1 / (len(blocks) + 1)))
        self._forward = self._checked if device.type == "cpu" else SharedBatches(self._checked)

    @property
    def batches_tiles(self) -> bool:
        """A GPU takes several tiles in one call; a CPU runs them side by side."""
        return self.device.type != "cpu"

    @property
    def bytes_per_pixel(self) -> int:
        factor = 1 if self.device.type == "cpu" else GPU_MEMORY_FACTOR
        return self.network.bytes_per_pixel * factor

    def run(self, batch: Tensor, on_advance: Callable[[float], None] | None = None) -> Tensor:
        """A deep network calls `on_advance` with each further share of the work that is done."""
        self._local.on_advance = on_advance
        return self._forward(batch)

    def survey(self, thumbnail: Tensor) -> Tensor:
        """A `SceneNetwork`'s maps."""
        return self._checked(thumbnail, "survey")

    def _tick(self, share: float) -> None:
        if on_advance := getattr(self._local, "on_advance", None):
            on_advance(share)

    def _checked(self, batch: Tensor, method: str = "forward") -> Tensor:
        result = self._call(getattr(self._fast, method), batch)
        for index in (~result.sum((1, 2, 3)).isfinite()).nonzero()[:, 0]:
            if self._fast is not self.network:
                result[index] = self._call(getattr(self.network, method), batch[index][None])[0]
            if not result[index].isfinite().all():
                raise ImageError("the model returned values that are not numbers, even in fp32")
        return result

    def _call(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        true_float32: Any = contextlib.nullcontext()
        if self.device.type == "cuda":
            true_float32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with self._turn, torch.inference_mode(), true_float32:
            return function(batch.to(self.device)).cpu()

    def _ready(self, network: Network, precision: str) -> Network:
        network.to(self.device, DTYPES[precision], memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze(network)
        return network

    def _passes(self, candidate: Network, precision: str, weights_id: str) -> bool:
        def measure() -> float:
            pictures = probes(candidate.in_channels)
            pair = (self.network, candidate)
            return agreement(*workers.run(lambda n: self._call(n, pictures), pair, at_once=1))

        return is_close_enough(f"{weights_id} {devices.describe(self.device)} {precision}", measure)
