"""Everything that decides a training run, and each task's defaults."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Loss = Literal["l1", "charbonnier", "psnr"]
Optimizer = Literal["muon", "adamw", "soap"]

DEFAULT_STEPS = 5000


class Preset(NamedTuple):
    """The `lite` network of a task, and the first stage of its training."""

    arch: str
    config: dict[str, Any]
    patch: int
    batch: int


PRESETS = {
    "denoise": Preset(
        "lite",
        {"widths": [48, 64, 96, 128], "encoder": [1, 1, 1], "decoder": [1, 2, 1], "attention": 2}
        | {"window": 4},
        patch=64,
        batch=24,
    ),
    "deblur": Preset(
        "lite_blur",
        {"widths": [32, 64, 96], "encoder": [1, 1], "decoder": [1, 1], "attention": 1, "window": 8},
        patch=128,
        batch=4,
    ),
    "derain": Preset(
        "lite",
        {"widths": [32, 64, 96], "encoder": [1, 1], "decoder": [1, 2], "attention": 2, "window": 8},
        patch=64,
        batch=16,
    ),
    "dehaze": Preset(
        "lite_haze",
        {"widths": [32, 48, 64, 96], "encoder": [0, 1, 1], "decoder": [0, 1, 1], "attention": 2}
        | {"cues": True},
        patch=192,
        batch=16,
    ),
    "segment": Preset(
        "lite_segment",
        {"encoder": "dinov2-small", "side": 480, "refined": True},
        patch=192,
        batch=8,
    ),
}

ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "restormer": ("restormer", {}),
    "uformer": ("uformer", {}),
    "uformer-t": ("uformer", {"width": 16, "depths": [2] * 9}),
    "taylorformer": ("mb_taylorformer", {}),
    "taylorformer-l": ("mb_taylorformer", {"depths": [4, 6, 6, 8], "branches": [2, 3, 3, 3]}),
}


@dataclass(frozen=True)
class Recipe:
    task: str
    data: tuple[str, ...]
    """Folders of clean photos, or of pairs."""
    start: str | None = None
    """A model's name or a weights file to fine-tune."""
    arch: str = "lite"
    steps: int | None = None
    minutes: float | None = None
    patch: int | None = None
    batch: int | None = None
    progressive: bool = True
    loss: Loss = "l1"
    optimizer: Optimizer | None = None
    learning_rate: float | None = None
    pair_share: float = 0.15
    """How often a sample is a given pair, when there are clean photos too."""
    gaussian_share: float = 0.0
    """How often a clean photo gets nothing but the papers' noise, in place of the broad mix."""
    single_view: bool = False
    """Whether a segmenter's encoder sees each picture only once, and never enlarged."""
    seed: int = 0
    inputs: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """The sides of further sets. With no `inputs`, they are clean photos."""
    val: tuple[str, ...] = ()

    def spent(self, step: int, seconds: float) -> float:
        """The share of the budget."""
        return max(step / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf))

    def shareable(self) -> dict[str, Any]:
        """For a file that gets shared, and should not reveal its maker's folders."""
        fields = asdict(self)
        for key in ("data", "inputs", "targets", "val"):
            fields[key] = [Path(path).resolve().name for path in fields[key]]
        return fields | {"start": self.start and Path(self.start).name}
