"""The networks: tensors in, tensors out.

An architecture's name is its module's path, with `_` for the dot: `lite_blur` is `lite/blur.py`.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from restore_cli.errors import CheckpointError
from restore_cli.models.base import Network


def architectures() -> Iterator[tuple[str, ModuleType]]:
    """Every module here that offers `build(**config)`."""
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = import_module(found.name)
        if hasattr(module, "build"):
            yield found.name.removeprefix(f"{__name__}.").replace(".", "_"), module


def build(arch: str, config: Mapping[str, Any]) -> Network:
    network: Network = _module(arch).build(**config)
    return network


def rename_keys(arch: str, state: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A published file's tensors under our names, which for most networks are the same."""
    rename = getattr(_module(arch), "rename_keys", None)
    return rename(state, config) if rename else state


def _module(arch: str) -> ModuleType:
    module = next((module for name, module in architectures() if name == arch), None)
    if module is None:
        raise CheckpointError(f"There is no architecture '{arch}' in this version of restore.")
    return module
