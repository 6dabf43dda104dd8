"""Other projects' restoration networks, through the optional spandrel."""

import math
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from restore_cli.errors import CheckpointError
from restore_cli.models.base import Network

ARCH = "spandrel"
INSTALL = "pip install spandrel"


class Foreign(Network):
    """Its memory is a guess, and it may not expect channels-last tensors."""

    bytes_per_pixel = 8000
    tile = 512
    memory_format = torch.contiguous_format

    def __init__(self, described: Any) -> None:
        super().__init__()
        self.described, self.model = described, described.model
        self.in_channels = self.out_channels = described.input_channels
        self.multiple = self.alignment = math.lcm(8, described.size_requirements.multiple_of)
        supported = {"fp16": described.supports_half, "bf16": described.supports_bfloat16}
        self.precisions = tuple(name for name in supported if supported[name])

    def forward(self, image: Tensor) -> Tensor:
        image = image.to(next(self.parameters()).dtype).contiguous()
        return torch.cat([self.described(one.clone()) for one in image.split(1)]).float()


def is_installed() -> bool:
    return find_spec("spandrel") is not None


def recognise(states: Iterable[Mapping[str, Tensor]], path: Path) -> Foreign | None:
    """The network of the first of these spellings of a state dict that spandrel knows."""
    import spandrel

    if find_spec("spandrel_extra_arches"):  # those with restrictive licences
        import spandrel_extra_arches

        spandrel_extra_arches.install(ignore_duplicates=True)
    for state in states:
        try:
            described = spandrel.ModelLoader().load_from_state_dict(dict(state))
        except spandrel.UnsupportedModelError:
            continue
        lead = f"{path} is {described.architecture.name}, which"
        channels = described.input_channels, described.output_channels
        if described.scale != 1:
            raise CheckpointError(
                f"{lead} enlarges pictures {described.scale} times; restore keeps their size."
            )
        if described.purpose != "Restoration" or channels not in ((1, 1), (3, 3)):
            raise CheckpointError(f"{lead} does not restore whole grey or RGB pictures.")
        return Foreign(described)
    return None
