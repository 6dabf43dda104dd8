"""A network on a device, in a precision, on the back end that suits them."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from restore_cli.engine import devices, transfers
from restore_cli.engine.backends import Backend, Kernels, Torch
from restore_cli.engine.batching import SharedBatches
from restore_cli.engine.precision import DTYPES, agreement, is_close_enough, probes
from restore_cli.errors import CompileError, ImageError, UsageError, reason, suggest
from restore_cli.events import Listener
from restore_cli.models.base import Block, Network
from restore_cli.system import workers

CPU = torch.device("cpu")
TORCH_MEMORY_FACTOR = 4  # plain layers keep whole maps between their operations
MEMORY_SHARE = 0.6
DEEP = 8  # a network with more blocks than this is slow even on a small picture
SMALL_JOB_PIXELS = 2_000_000  # what a shallow one may do before compiling is worth the wait

OnAdvance = Callable[[float], None]


class Readied(NamedTuple):
    backend: Backend
    precision: str
    network: Network
    exact: Network | None = None
    """In float32, for the tiles on which 16 bits overflow."""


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
        listener: Listener | None = None,
    ) -> None:
        if precision != "auto" and precision not in DTYPES:
            hint = suggest(precision, ["auto", *DTYPES])
            raise UsageError(f"There is no precision '{precision}'. {hint}")
        self._wanted, self._weights_id = precision, weights_id
        self._listener, self._local = listener or Listener(), threading.local()
        self._choosing = threading.Lock()
        self._pixels_until_compiling: int | None = None
        network.eval().requires_grad_(False)
        on_gpu = None if device.type == "cpu" else self._on_gpu(network, device)
        self._readied = on_gpu or self._on_cpu(network)
        self.device = self._readied.backend.device
        self.allowance = devices.limit_memory(self.device, max_memory, self.network)
        """What `max_memory` leaves for the work."""
        self._forward = SharedBatches(self._checked) if self.batches_tiles else self._checked

    @property
    def network(self) -> Network:
        return self._readied.network

    @property
    def precision(self) -> str:
        return self._readied.precision

    @property
    def backend(self) -> str:
        return self._readied.backend.name

    @property
    def batches_tiles(self) -> bool:
        """A GPU takes several tiles in one call; a CPU runs them side by side."""
        return self.device != CPU

    @property
    def bytes_per_pixel(self) -> int:
        is_whole = self.batches_tiles or (self.backend == "torch" and _depth(self.network) > DEEP)
        return self.network.bytes_per_pixel * (TORCH_MEMORY_FACTOR if is_whole else 1)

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
        with self._choosing:
            if self._pixels_until_compiling is not None:
                self._pixels_until_compiling -= batch[:, 0].numel()
                if self._pixels_until_compiling < 0:
                    self._pixels_until_compiling = None
                    self._readied = self._on_cpu(self._readied.exact or self.network, is_due=True)
        if self.device.type != "cuda":
            return self._forward(batch)
        return transfers.download(self._forward(transfers.upload(batch, self.device)))

    def estimate_scene(self, thumbnail: Tensor) -> Tensor:
        return self._checked(thumbnail, "estimate_scene")

    def _checked(self, batch: Tensor, method: str = "forward") -> Tensor:
        backend, _, network, exact = self._readied
        result = self._call(backend, getattr(network, method), batch)
        for index in (~result.sum((1, 2, 3)).isfinite()).nonzero()[:, 0]:
            if exact is not None:
                with torch.inference_mode():
                    result[index] = self._call(backend, getattr(exact, method), batch[index][None])
            if not result[index].isfinite().all():
                raise ImageError("the model returned values that are not numbers, even in fp32")
        return result

    def _call(self, backend: Backend, function: Callable[..., Tensor], batch: Tensor) -> Tensor:
        on_advance = getattr(self._local, "on_advance", None)

        def on_its_thread(batch: Tensor) -> Tensor:
            self._local.on_advance = on_advance
            return function(batch)

        with torch.inference_mode():
            return backend.call(on_its_thread, batch)

    def _on_cpu(self, network: Network, *, is_due: bool = False) -> Readied:
        """With kernels, unless they lack its layers or precision, or would not repay compiling."""
        offered, depth = devices.kernel_precisions(), _depth(network)
        precisions = [name for name in self._precisions(CPU, network) if name in offered]
        if depth and self._wanted in ("auto", "fp32", *offered):
            try:
                if (are_compiled := Kernels.are_compiled(precisions)) or is_due or depth > DEEP:
                    if not are_compiled:
                        self._listener.status("Compiling kernels for this processor, once.")
                    return self._ready(Kernels(precisions), network, precisions)
                self._pixels_until_compiling = SMALL_JOB_PIXELS
            except (ImportError, CompileError) as error:
                self._listener.note(f"Running more slowly, without CPU kernels: {reason(error)}.")
        return self._ready(Torch(CPU), network, self._precisions(CPU, network))

    def _on_gpu(self, network: Network, device: torch.device) -> Readied | None:
        """Unless the network fails there, or gives other results than on the CPU."""

        def measure() -> float:
            expected = self._probe(Torch(CPU), network)
            return agreement(expected, self._probe(backend, backend.ready(network, "fp32")))

        backend = Torch(device)
        try:
            if is_close_enough(f"{self._weights_id()} {devices.describe(device)} cpu", measure):
                return self._ready(backend, network, self._precisions(device, network))
            cause = "its results differ from the CPU's"
        except (RuntimeError, MemoryError) as error:
            cause = "it is out of memory" if devices.is_out_of_memory(error) else reason(error)
        self._listener.note(f"Using the CPU instead of {device}: {cause}.")
        network.cpu()
        return None

    def _precisions(self, device: torch.device, network: Network) -> list[str]:
        if self._wanted != "auto":
            return [self._wanted]
        return [name for name in devices.native_precisions(device) if name in network.precisions]

    def _ready(self, backend: Backend, network: Network, precisions: list[str]) -> Readied:
        """In the first precision that was asked for, or that stays close to float32."""

        def measure() -> float:
            exact = self._probe(backend, backend.ready(network, "fp32"))
            return agreement(exact, self._probe(backend, ready))

        for precision in [*precisions, "fp32"]:
            ready = backend.ready(network, precision)
            if precision in (self._wanted, "fp32") or is_close_enough(
                f"{self._weights_id()} {devices.describe(backend.device)} "
                f"{backend.name} {precision}",
                measure,
            ):
                break
        depth = _depth(ready)
        for block in (m for m in ready.modules() if isinstance(m, Block) and depth > DEEP):
            block.register_forward_hook(lambda *_: self._tick(1 / (depth + 1)))
        can_overflow = backend.name == "torch" and precision != "fp32"
        return Readied(backend, precision, ready, network if can_overflow else None)

    def _probe(self, backend: Backend, network: Network) -> Tensor:
        self._local.on_advance = None
        return network.visible(self._call(backend, network, probes(network.in_channels)))

    def _tick(self, share: float) -> None:
        workers.check_stop()
        if on_advance := getattr(self._local, "on_advance", None):
            on_advance(share)


def _depth(network: Network) -> int:
    return sum(isinstance(module, Block) for module in network.modules())
