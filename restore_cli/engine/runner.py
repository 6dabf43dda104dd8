"""A network on a device, in a precision."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from restore_cli.engine import devices, transfers
from restore_cli.engine.batching import SharedBatches
from restore_cli.engine.precision import DTYPES, agreement, is_close_enough, probes
from restore_cli.errors import ImageError, UsageError, suggest
from restore_cli.models.base import Block, Network, freeze
from restore_cli.system import workers

GPU_MEMORY_FACTOR = 4  # a GPU works on whole maps, not cells
MEMORY_SHARE = 0.6

OnAdvance = Callable[[float], None]


class Engine:
    """Float32 batches on the CPU in, float32 batches on the CPU out. Takes over the network.

    `max_memory` bounds the bytes held on a GPU, or on the CPU those of the whole process.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        precision: str,
        weights_id: Callable[[], str],
        max_memory: int | None = None,
    ) -> None:
        if precision != "auto" and precision not in DTYPES:
            hint = suggest(precision, ["auto", *DTYPES])
            raise UsageError(f"There is no precision '{precision}'. {hint}")
        self.device = device
        # MPS is not safe to call from two threads.
        self._turn: Any = contextlib.nullcontext() if device.type == "cpu" else threading.Lock()
        self.network = self._fast = self._ready(network)
        self.precision = "fp32"
        for name in devices.native_precisions(device) if precision == "auto" else [precision]:
            candidate = self._ready(_cast(network, DTYPES[name])) if name != "fp32" else network
            if precision != "auto" or self._passes(candidate, name, weights_id()):
                self._fast, self.precision = candidate, name
                break
        self.allowance = devices.limit_memory(device, max_memory, network) if max_memory else None
        """What `max_memory` leaves for the work."""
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

    def room(self, held: int = 0) -> int:
        """The bytes that tiles may take, while pictures of `held` bytes are in main memory."""
        free = devices.free_memory(self.device)
        if self.allowance is not None:
            free = min(free, self.allowance - (0 if self.batches_tiles else held))
            if free <= 0:
                raise ImageError(f"needs {-free / 1e6:.0f} MB more than the memory limit allows")
        return int(free * MEMORY_SHARE)

    def run(self, batch: Tensor, on_advance: OnAdvance | None = None) -> Tensor:
        """A deep network calls `on_advance` with each further share of the work that is done."""
        self._local.on_advance = on_advance
        if self.device.type != "cuda":
            return self._forward(batch)
        return transfers.download(self._forward(transfers.upload(batch, self.device)))

    def estimate_scene(self, thumbnail: Tensor) -> Tensor:
        """A `SceneNetwork`'s maps."""
        return self._checked(thumbnail, "estimate_scene")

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
        """The result comes back to where the batch is."""
        exact: Any = (
            transfers.exact_convolutions if self.device.type == "cuda" else contextlib.nullcontext
        )
        with self._turn, torch.inference_mode(), exact():
            return function(batch.to(self.device)).to(batch.device)

    def _ready(self, network: Network) -> Network:
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze(network)
        return network

    def _passes(self, candidate: Network, precision: str, weights_id: str) -> bool:
        def shown(network: Network) -> Tensor:
            return network.visible(self._call(network, probes(network.in_channels)))

        def measure() -> float:
            return agreement(*workers.run(shown, (self.network, candidate), at_once=1))

        return is_close_enough(f"{weights_id} {devices.describe(self.device)} {precision}", measure)


def _cast(network: Network, dtype: torch.dtype) -> Network:
    """A copy in `dtype`, made without a float32 copy on the way."""
    cast = {id(p): nn.Parameter(p.to(dtype), requires_grad=False) for p in network.parameters()}
    return copy.deepcopy(network, cast).to(dtype)
