"""What every network promises to the engine, the tiler and the trainer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.masks.classes import Classes


class Network(nn.Module):
    """Float32 (B, in_channels, H, W) in [0, 1], of any size -> float32 (B, out_channels, H, W)."""

    in_channels = 3
    out_channels = 3
    multiple = 8  # sides are padded to a multiple of this
    alignment = 8  # tiles that start at a multiple of this are downsampled like the whole picture
    bytes_per_pixel = 4000  # peak working memory in float32 with the CPU kernels
    tile = 1024  # the largest tile that pays on a CPU
    overlap = 32
    memory_format = torch.channels_last
    precisions: tuple[str, ...] = ("fp16", "bf16")  # the 16-bit types that are worth a try
    classes: Classes = ()  # a network that has classes gives logits, not a picture
    thumbnail_side: int | None = None  # set by one that works through `estimate_scene`
    encoder_name: str | None = None  # the catalogue entry that `attach_encoder` must be given
    is_encoder = False  # it gives features, and is of no use by itself
    has_draft = False  # it has a cheap first stage, `draft`, worth training before the rest

    def estimate_scene(self, thumbnail: Tensor) -> Tensor:
        """Coarse float32 maps that cover the whole picture."""
        raise NotImplementedError

    def restore_pixels(self, image: Tensor, maps: Tensor) -> Tensor:
        """Restore any part of the picture, given that part of the maps at its own size."""
        raise NotImplementedError

    def draft(self, image: Tensor) -> Tensor:
        """The first stage's result."""
        raise NotImplementedError

    def attach_encoder(self, encoder: "Network") -> None:
        """Give it the pretrained encoder that its own file leaves out."""
        raise NotImplementedError

    def residual(self, x: Tensor) -> Tensor:
        """What to add to `x`, which is padded, channels-last and in the network's dtype."""
        raise NotImplementedError

    def start(self, image: Tensor) -> Tensor:
        """What the residual is added to."""
        return image

    def visible(self, output: Tensor) -> Tensor:
        """The output in [0, 1], as far as it matters to the result."""
        return output.clamp(0, 1)

    def prepare(self, image: Tensor) -> Tensor:
        x = pad_to_multiple(image, self.multiple).to(next(self.parameters(), image).dtype)
        return x.contiguous(memory_format=self.memory_format)

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        return self.start(image) + self.residual(self.prepare(image))[..., :height, :width].float()


class Framing(NamedTuple):
    """How a picture is shown to a segmenter: as large as fits, through a sliding window."""

    short: int
    long: int
    window: int
    stride: int
    smooth: bool = False
    """Whether a reduction averages. SETR's, which its scores depend on, does not."""

    def fit(self, height: int, width: int, scale: float = 1) -> tuple[int, int]:
        scale *= min(self.short / min(height, width), self.long / max(height, width))
        return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))

    def windowed(self, tile: int | None, overlap: int | None) -> "Framing":
        """With the user's window and overlap. A window of 0 is the whole picture."""
        window = self.window if tile is None else tile
        stride = window * self.stride // self.window if overlap is None else window - overlap
        return self._replace(window=window, stride=max(1, stride))


class SegmentationNetwork(Network):
    """Gives (B, classes, H, W) logits."""

    framing: Framing
    numbering: str | None = None  # the published list whose indices its classes have in a mask
    refined = False  # whether its edges are to be fitted to the full-size picture

    @property
    def tile(self) -> int:  # type: ignore[override]
        return self.framing.window

    def visible(self, output: Tensor) -> Tensor:
        return output.softmax(1)


class Block(nn.Module):
    """A repeated unit of a network. Progress within a tile is counted in these."""


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad the bottom and right by reflection, repeatedly if the map is smaller than the padding."""
    below, right = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    while below or right:
        height, width = x.shape[-2:]
        down, across = min(below, height - 1), min(right, width - 1)
        if not (down or across):  # a single row or column has nothing to reflect
            return F.pad(x, (0, right, 0, below), mode="replicate")
        x = F.pad(x, (0, across, 0, down), mode="reflect")
        below, right = below - down, right - across
    return x
