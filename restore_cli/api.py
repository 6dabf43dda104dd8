"""`load` a model once, then call it on paths, PIL images, arrays or tensors."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from restore_cli import catalog, images, machine, tasks, tiling
from restore_cli.catalog import Entry
from restore_cli.engine import Engine, choose_device
from restore_cli.errors import CheckpointError, DownloadError, ImageError, UsageError
from restore_cli.events import Listener
from restore_cli.images import Picture, feed
from restore_cli.models.base import SceneNetwork
from restore_cli.pipeline import Crop, OnProgress, Options, Pass, Result
from restore_cli.weights import checkpoint, store
from restore_cli.weights.checkpoint import Checkpoint

FilePath = str | os.PathLike[str]
ARRAY_TYPES = (np.uint8, np.uint16, np.float16, np.float32, np.float64)


def load(
    task: str,
    model: str | None = None,
    *,
    weights: FilePath | None = None,
    device: str = "auto",
    precision: str = "auto",
    tile: int | None = None,
    overlap: int | None = None,
    strength: float = 1.0,
    prefer_whole: bool = False,
    offline: bool = False,
    listener: Listener | None = None,
) -> "Restorer":
    """A model by name, or the `weights` in a file, ready to run.

    With neither, it is the task's default, or `lite` if the default cannot be downloaded.
    `prefer_whole` tiles only pictures that do not fit in memory.
    """
    needs_scene = tasks.find(task).needs_scene
    if model and weights:
        raise UsageError("Give a model's name or a weights file, not both.")
    if not 0 <= strength <= 1:
        raise UsageError(f"Strength {strength:g} must lie between 0 and 1.")
    where, listener = choose_device(device), listener or Listener()
    entry = None
    if weights:
        path = Path(weights)
        loaded = checkpoint.load(path)
    else:
        entry = catalog.find(task, model)
        try:
            loaded = open_entry(entry, listener, offline=offline)
        except DownloadError as error:
            if model:
                raise
            listener.note(f"Using lite instead. {error}")
            entry = catalog.find(task, "lite")
            loaded = open_entry(entry, listener, offline=offline)
        path = entry.path
    tiling.check(loaded.network, tile, overlap)
    machine.keep_freed_memory()
    options = Options(tile, overlap, strength, needs_scene, prefer_whole)
    return Restorer(loaded, path, entry, where, precision, options)


def open_entry(entry: Entry, listener: Listener, *, offline: bool) -> Checkpoint:
    def read(path: Path) -> Checkpoint:
        return checkpoint.load(path, entry.arch, entry.config)

    path = store.fetch(entry, listener, offline=offline, check=read)
    try:
        return read(path)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{store.advice(entry)}") from error


class Restorer:
    """A loaded model. It may be called from several threads at once."""

    def __init__(
        self,
        loaded: Checkpoint,
        path: Path,
        entry: Entry | None,
        device: torch.device,
        precision: str,
        options: Options,
    ) -> None:
        self.path, self.entry, self.options = path, entry, options
        self.name = entry.name if entry else path.name
        if precision == "auto" and isinstance(loaded.network, SceneNetwork):
            precision = "fp32"  # its network sees only a thumbnail, so there is nothing to gain
        self.engine = Engine(loaded.network, device, precision, lambda: self.weights_sha256)

    @cached_property
    def weights_sha256(self) -> str:
        return store.sha256(self.path)

    @property
    def device(self) -> str:
        return str(self.engine.device)

    @property
    def precision(self) -> str:
        return self.engine.precision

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
        uint8, uint16, or float with white at 1. `right` is a dual-pixel model's second view.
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
        return Pass(
            self.engine,
            self.options,
            picture,
            right=right,
            crop=crop,
            clip=clip,
            on_progress=on_progress,
        ).run()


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
    if pixels.dtype not in ARRAY_TYPES:
        raise ImageError(f"Pixels must be uint8, uint16 or float, not {pixels.dtype}.")
    if pixels.dtype.kind == "f" and (mean := float(pixels.mean(dtype=np.float64))) > 8:
        raise ImageError(
            f"Float pixels have white at 1, but these average {mean:.0f}. Rescale them."
        )
    return Picture(np.atleast_3d(pixels))
