"""How each line of papers measures PSNR and SSIM, and numbers the classes in its masks."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from restore_cli.errors import UsageError, suggest
from restore_cli.masks import classes as class_lists
from restore_cli.masks.classes import IGNORED, Classes

if TYPE_CHECKING:
    from restore_cli.data.datasets import Dataset

REACH = 15
NUMBERINGS = {
    "ade20k": r"(?<![a-z])ade(20k|challenge|(?![a-z]))",
    "cityscapes": "labeltrainids|cityscapes",
    "pascal-context": "segmentationclasscontext|pascal.?context",
}
"""What in a mask's path shows that it is from one of the published sets."""

Channel = Literal["rgb", "y"]
Ssim = Literal["gaussian", "uniform", "matlab"]
Padding = Literal["reflect", "square"]


@dataclass(frozen=True)
class Protocol:
    name: str
    channel: Channel = "rgb"
    border: int = 0
    rounded: bool = True
    """Whether the result is rounded to 8 bits before it is scored."""
    ssim: Ssim = "gaussian"
    ssim_range: int = 1
    padding: Padding = "reflect"
    align: int = 0
    """The largest shift that is undone before scoring, in pixels."""
    sigma: float | None = None
    seed: int = 0
    measures: ClassVar[tuple[str, ...]] = ("psnr", "ssim", "input_psnr", "input_ssim")

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        parts = [
            f"{self.channel.upper()} {'in 8 bits' if self.rounded else 'unrounded'}",
            f"border {max(self.border, self.align)}",
            f"{self.ssim} SSIM" + (" of range 2" if self.ssim_range == 2 else ""),
            f"{self.padding} padding",
        ]
        if self.align:
            parts.append("at the best shift")
        if self.sigma is not None:
            parts.append(f"noise of seed {self.seed}")
        return f"protocol {self.name} ({', '.join(parts)})"


@dataclass(frozen=True)
class MaskProtocol:
    name: str
    classes: Classes
    ignored: Collection[int]
    scales: Sequence[float]
    flip: bool
    measures: ClassVar[tuple[str, ...]] = ("miou", "pixel_accuracy")

    def as_json(self) -> dict[str, Any]:
        ignored = {*self.ignored, IGNORED} - {entry.value for entry in self.classes}
        return vars(self) | {"classes": len(self.classes), "ignored": sorted(ignored)}

    def __str__(self) -> str:
        parts = [f"{len(self.classes)} classes of {self.name}"]
        parts.append(f"values {self.as_json()['ignored']} ignored")
        if len(self.scales) > 1 or self.flip:
            parts.append(f"scales {list(self.scales)}, flip {'on' if self.flip else 'off'}")
        return ", ".join(parts)


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("rgb"),
        Protocol("sidd", rounded=False, ssim="matlab"),
        Protocol("gopro", ssim="matlab"),
        # The authors' scikit-image took floats to run from -1 to 1.
        Protocol("uformer-gopro", rounded=False, ssim="uniform", ssim_range=2, padding="square"),
        Protocol("dpdd", rounded=False, ssim="uniform"),
        Protocol("rain", channel="y"),
        Protocol("sots", rounded=False),
    )
}
DEFAULTS = {"denoise": "rgb", "deblur": "gopro", "derain": "rain", "dehaze": "sots"}


def choose(task: str, name: str | None = None, **overrides: Any) -> Protocol:
    """A protocol by name, or the task's, with every override that is not None."""
    name = name or DEFAULTS[task]
    if name not in PROTOCOLS:
        raise UsageError(f"There is no protocol '{name}'. {suggest(name, PROTOCOLS)}")
    return replace(PROTOCOLS[name], **{k: v for k, v in overrides.items() if v is not None})


def for_masks(dataset: "Dataset", name: str | None, **views: Any) -> MaskProtocol:
    """The numbering of `classes.txt`, or of the published set that is named here or by the files.
    It is never taken from the model: a wrong one gives a plausible, worthless score."""
    if name and name not in NUMBERINGS:
        raise UsageError(f"There is no protocol '{name}'. {suggest(name, NUMBERINGS)}")
    if dataset.classes and dataset.classes_file:
        values = [entry.value for entry in dataset.classes]
        if name and values != [entry.value for entry in class_lists.published(name)]:
            raise UsageError(f"{dataset.classes_file} does not number its classes as {name} does.")
        return MaskProtocol(dataset.classes_file.name, dataset.classes, dataset.ignored, **views)
    inside = dataset.pairs[0].target.absolute().parts[len(dataset.folder.absolute().parts) - 1 :]
    path = "/".join(inside).lower()
    name = name or next((n for n, mark in NUMBERINGS.items() if re.search(mark, path)), None)
    if not name:
        raise UsageError(
            f"Nothing says what the values in the masks of {dataset.folder} stand for. Write "
            f"{dataset.folder / 'classes.txt'} with lines such as '0 sky' and '11 ignore', name "
            f"such a file with --classes, or pass --protocol {', '.join(NUMBERINGS)}."
        )
    return MaskProtocol(name, *class_lists.read(class_lists.FOLDER / f"{name}.txt"), **views)
