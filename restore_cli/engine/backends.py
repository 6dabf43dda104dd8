"""The two ways of running a network: as it is defined, or with CPU kernels for its layers."""

import contextlib
import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from restore_cli.engine import transfers
from restore_cli.engine.precision import DTYPES
from restore_cli.models.base import Network
from restore_cli.system import workers

Call = Callable[[Tensor], Tensor]


class Torch:
    """Any network, on any device."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._turn = threading.Lock()  # MPS is not safe to call from two threads

    def ready(self, network: Network, precision: str) -> Network:
        network.to(self.device, memory_format=network.memory_format)  # type: ignore[call-overload]
        if precision == "fp32":
            return network
        # Parameters are cast as they are copied, which spares a float32 copy on the way.
        dtype = DTYPES[precision]
        cast = {id(p): nn.Parameter(p.to(dtype), requires_grad=False) for p in network.parameters()}
        return copy.deepcopy(network, cast).to(dtype)

    def call(self, function: Call, batch: Tensor) -> Tensor:
        """The result comes back to where the batch is."""
        if self.device.type == "cpu":
            return workers.run_threaded(partial(function, batch))
        is_cuda = self.device.type == "cuda"
        exact: Any = transfers.exact_convolutions if is_cuda else contextlib.nullcontext
        with self._turn, exact():
            return function(batch.to(self.device)).to(batch.device)


class Kernels:
    """Our own layers on a CPU. Only the products' operands are ever in bf16."""

    name = "kernels"
    device = torch.device("cpu")

    @staticmethod
    def are_compiled(precisions: list[str]) -> bool:
        from restore_cli.kernels import library, target

        return all(library.find(target.host(bf16=p == "bf16")) for p in {"fp32", *precisions})

    def __init__(self, precisions: list[str]) -> None:
        """Compiles what is not in the cache."""
        from restore_cli.kernels import library, target

        names = sorted({"fp32", *precisions})
        found = library.load(*(target.host(bf16=name == "bf16") for name in names))
        self._libraries = dict(zip(names, found, strict=True))

    def ready(self, network: Network, precision: str) -> Network:
        from restore_cli.kernels.swap import Swap

        return workers.run(Swap(self._libraries["fp32"], self._libraries[precision]), [network])[0]

    def call(self, function: Call, batch: Tensor) -> Tensor:
        return function(batch) if workers.is_inside() else workers.run(function, [batch])[0]


Backend = Torch | Kernels
