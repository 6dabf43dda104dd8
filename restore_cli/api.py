"""`load` a model once, then call it on paths, PIL images, arrays or tensors."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
import torch
from PIL import Image

from restore_cli import images, tasks
from restore_cli.engine import Engine, choose_device
from restore_cli.errors import ImageError, UsageError
from restore_cli.events import Listener
from restore_cli.images import Picture, feed
from restore_cli.inference import tiling
from restore_cli.inference.loop import OnProgress
from restore_cli.inference.pipeline import Crop, Pipeline, Result
from restore_cli.inference.restoring import Options, Step
from restore_cli.inference.segmenting import SegmentationPipeline
from restore_cli.masks import classes as class_lists
from restore_cli.masks import edges
from restore_cli.masks.classes import Class, Classes
from restore_cli.masks.segmentation import Segmentation
from restore_cli.models.base import SegmentationNetwork
from restore_cli.system import machine
from restore_cli.weights import loading, store
from restore_cli.weights.loading import Found

FilePath = str | os.PathLike[str]
SMALLEST_SCALE, LARGEST_SCALE = 0.25, 2.0
FEATHER = 0.002  # of the shorter side


@overload
def load(  # type: ignore[overload-overlap]
    task: Literal["segment"], model: str | None = None, **options: Any
) -> "Segmenter": ...
@overload
def load(
    task: str,
    model: str | None = None,
    *,
    weights: FilePath | None = ...,
    device: str = ...,
    precision: str = ...,
    tile: int | None = ...,
    overlap: int | None = ...,
    max_memory: int | None = ...,
    strength: float = ...,
    prefer_whole: bool = ...,
    adapt: bool = ...,
    offline: bool = ...,
    listener: Listener | None = ...,
) -> "Restorer": ...
def load(  # type: ignore[misc]
    task: str,
    model: str | None = None,
    *,
    weights: FilePath | None = None,
    device: str = "auto",
    precision: str = "auto",
    tile: int | None = None,
    overlap: int | None = None,
    max_memory: int | None = None,
    strength: float = 1.0,
    prefer_whole: bool = False,
    adapt: bool = True,
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    offline: bool = False,
    listener: Listener | None = None,
) -> "Restorer | Segmenter":
    """A model by name, or the `weights` in a file, ready to run.

    With neither, it is the task's default, or `lite` if the default cannot be downloaded.
    `prefer_whole` tiles only pictures that do not fit in memory. `max_memory` is in bytes.
    With `adapt` off, a picture is shown to the model as it is stored, as papers do.
    `scales` and `flip` are for `segment`: the views of a picture whose results are averaged.
    """
    row = tasks.find(task)
    if not 0 <= strength <= row.strongest:
        raise UsageError(f"Strength {strength:g} must lie between 0 and {row.strongest:g}.")
    if not (scales and all(SMALLEST_SCALE <= scale <= LARGEST_SCALE for scale in scales)):
        raise UsageError(f"Scales must lie between {SMALLEST_SCALE:g} and {LARGEST_SCALE:g}.")
    if strength != 1 if row.labels else flip or tuple(scales) != (1,):
        raise UsageError(f"{task} has no {'strength' if row.labels else 'scales and no flip'}.")
    listener = listener or Listener()
    where, path = choose_device(device, listener), Path(weights) if weights else None
    found = loading.find(row, model, path, listener, offline=offline)
    tiling.check(found.network, tile, overlap)
    machine.keep_freed_memory()
    options = Options(
        tile, overlap, strength, row.needs_scene, prefer_whole, adapt, tuple(scales), flip
    )
    kind = Segmenter if row.labels else Restorer
    return kind(row.name, found, where, precision, options, max_memory, listener)


class Model:
    """A loaded model. It may be called from several threads at once."""

    def __init__(
        self,
        task: str,
        found: Found,
        device: torch.device,
        precision: str,
        options: Options,
        max_memory: int | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.task, self.path, self.entry, self.options = task, found.path, found.entry, options
        self.name = found.entry.name if found.entry else found.path.name
        self.engine = Engine(
            found.network, device, precision, lambda: self.weights_sha256, max_memory, listener
        )

    @cached_property
    def weights_sha256(self) -> str:
        return store.known_sha256(self.entry) if self.entry else store.sha256(self.path)

    @property
    def device(self) -> str:
        return str(self.engine.device)

    @property
    def precision(self) -> str:
        return self.engine.precision


class Segmenter(Model):
    @property
    def classes(self) -> Classes:
        """What the indices in its masks stand for."""
        return self._numbered[0]

    @property
    def known(self) -> dict[int, Class]:
        """The classes that it can find, by index."""
        return self._numbered[1]

    @cached_property
    def _numbered(self) -> tuple[Classes, dict[int, Class]]:
        network = cast(SegmentationNetwork, self.engine.network)
        return class_lists.numbered(network.classes, network.numbering)

    def __call__(self, image: Any, on_progress: OnProgress | None = None) -> Segmentation:
        """Takes one image in any form that a `Restorer` does."""
        return self.plan(_to_picture(image)).run(on_progress)

    def plan(self, picture: Picture) -> SegmentationPipeline:
        framing = cast(SegmentationNetwork, self.engine.network).framing
        framing = framing.windowed(self.options.tile, self.options.overlap)
        return SegmentationPipeline(self.engine, framing, self.options, self.name, picture)


class Chain:
    """Restorers that run one after another, with float between them. It is called as one is."""

    def __init__(self, restorers: Iterable["Chain"]) -> None:
        restorers = list(restorers)
        if not (restorers and all(isinstance(part, Chain) for part in restorers)):
            raise UsageError("A chain takes one or more models that restore pictures.")
        self._steps = [step for restorer in restorers for step in restorer.steps]

    @property
    def steps(self) -> list[Step]:
        return self._steps

    def then(self, restorer: "Chain") -> "Chain":
        return Chain([self, restorer])

    def only(self, names: Iterable[str], segmenter: Segmenter | None = None) -> "Chain":
        """The same for just these classes, feathered. The default `segmenter` is `lite`."""
        return self._limited(names, segmenter, inverted=False)

    def excepting(self, names: Iterable[str], segmenter: Segmenter | None = None) -> "Chain":
        """The same for all but these classes."""
        return self._limited(names, segmenter, inverted=True)

    def _limited(self, names: Iterable[str], given: Segmenter | None, *, inverted: bool) -> "Chain":
        segmenter = given or load("segment", "lite", device=str(self.steps[0].engine.device))
        names = [segmenter.known[index].name for index in class_lists.find(segmenter.known, names)]

        def part(picture: Picture) -> np.ndarray:
            opacity = edges.softened(segmenter(picture).matte(names), FEATHER * min(picture.size))
            return ~opacity if inverted else opacity

        chain = Chain([self])
        chain._steps = [step._replace(parts=(*step.parts, part)) for step in self.steps]
        return chain

    @overload
    def __call__(self, image: FilePath | Picture, right: Any = None) -> Picture: ...
    @overload
    def __call__(self, image: Image.Image, right: Any = None) -> Image.Image: ...
    @overload
    def __call__(self, image: np.ndarray, right: Any = None) -> np.ndarray: ...
    @overload
    def __call__(self, image: torch.Tensor, right: Any = None) -> torch.Tensor: ...
    def __call__(self, image: Any, right: Any = None) -> Any:
        """Restore an image and return the same kind of thing; for a path, a `Picture`.

        Arrays are (H, W) or (H, W, C), tensors (H, W), (C, H, W) or (B, C, H, W); RGB order;
        integers or floats, of any range. `right` is a dual-pixel model's second view.
        """
        if isinstance(image, torch.Tensor) and image.ndim == 4:
            rights = [None] * len(image) if right is None else right
            return torch.stack([self(*views) for views in zip(image, rights, strict=True)])
        picture = _to_picture(image)
        is_bare = isinstance(image, np.ndarray | torch.Tensor)
        noisy_floats = is_bare and picture.pixels.dtype.kind == "f"
        restored = self.restore(
            picture,
            right=None if right is None else _to_picture(right),
            clip=not noisy_floats or feed.has_highlights(picture.colour),
        ).picture
        if isinstance(image, Image.Image):
            return images.to_pil(restored)
        if isinstance(image, np.ndarray):
            return restored.pixels.reshape(image.shape)
        if isinstance(image, torch.Tensor):
            return torch.from_numpy(restored.pixels).permute(2, 0, 1).reshape(image.shape).to(image)
        return restored

    def restore(
        self,
        picture: Picture,
        *,
        right: Picture | None = None,
        crop: Crop | None = None,
        clip: bool = True,
        on_progress: OnProgress | None = None,
    ) -> Result:
        """The form with every control. `crop` is (x, y, width, height). With `clip` off, float
        values outside [0, 1] are taken as noise and go to the network as they are."""
        return self.plan(picture, right=right, crop=crop, clip=clip).run(on_progress)

    def plan(
        self,
        picture: Picture,
        *,
        right: Picture | None = None,
        crop: Crop | None = None,
        clip: bool = True,
    ) -> Pipeline:
        """The first half of `restore`: it gives `working_bytes` now, and `run` for later."""
        return Pipeline(self.steps, picture, right=right, crop=crop, clip=clip)


class Restorer(Model, Chain):
    """A chain of one step."""

    @property
    def steps(self) -> list[Step]:
        return [Step(self.task, self.engine, self.options)]


def _to_picture(image: Any) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, Image.Image):
        return images.from_pil(image)
    if isinstance(image, str | os.PathLike):
        return images.read_named(image)
    if isinstance(image, torch.Tensor):
        tensor = image.detach().cpu()
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        pixels, layout = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy(), "C, H, W"
    elif isinstance(image, np.ndarray):
        pixels, layout = image, "H, W, C"
    else:
        raise TypeError(f"Expected a path, PIL image, array or tensor, not {type(image).__name__}.")
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        raise ImageError(f"The shape {tuple(image.shape)} is not (H, W) or ({layout}) with C <= 4.")
    if pixels.dtype.kind not in "uif":
        raise ImageError(f"Pixels must be integers or floats, not {pixels.dtype}.")
    return Picture(np.atleast_3d(pixels))
