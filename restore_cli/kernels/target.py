"""The processor that kernels are compiled for."""

import json
import os
from typing import NamedTuple

from llvmlite import binding

VARIABLE = "RESTORE_KERNEL_TARGET"  # how the compiling process is told
PREFIX = "restore_"  # of each kernel's symbol
HEADER_BYTES = 64  # of a packed layer
WINOGRAD_POINT = 2**0.5  # with its inverse, it rounds far less than the usual 1 and 2


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector: 16 with AVX-512, else 8."""
    bf16: bool
    """Whether the products' operands are bf16. Without the instructions, they are emulated."""

    @property
    def step(self) -> int:
        """The operands in 32 bits, which a product consumes at once."""
        return 2 if self.bf16 else 1

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def host(*, bf16: bool = False) -> Target:
    """This processor, or the one that Numba's own environment variables name."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES") or binding.get_host_cpu_features().flatten()
    lanes = 16 if "+avx512f" in features.split(",") else 8
    return Target(binding.get_process_triple(), cpu, features, lanes, bf16)


def being_compiled() -> Target:
    return Target(*json.loads(os.environ[VARIABLE]))
