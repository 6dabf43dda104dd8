"""SETR (Zheng et al., 2021): a vision transformer with the Naive, PUP or MLA decoder.

mmsegmentation's checkpoints and the authors' differ in their keys and in a few settings.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.masks import classes as class_lists
from restore_cli.models.base import Framing, SegmentationNetwork
from restore_cli.models.layers.convolution import (
    conv,
    enlarged,
    named,
)
from restore_cli.models.layers.layout import to_bchw
from restore_cli.models.layers.vit import ViT, layer_norm, normalised
from restore_cli.models.shapes import Shapes

PATCH = 16
CHANNELS = 256
DATA_SETS = {
    150: ("ade20k", Framing(short=512, long=2048, window=512, stride=341)),
    19: ("cityscapes", Framing(short=1025, long=2049, window=768, stride=512)),
    60: ("pascal-context", Framing(short=520, long=4160, window=480, stride=320)),
}

Decoder = Literal["naive", "pup", "mla"]


def conv_norm_relu(inputs: int, outputs: int, size: int, *, bias: bool = False) -> nn.Module:
    layer = conv(inputs, outputs, size, bias=bias)
    return named(conv=layer, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))


class Progressive(nn.Module):
    """PUP, or with one 1x1 stage, Naive. mmsegmentation enlarges before its 1x1 classifier;
    enlarging after it gives the same for less."""

    def __init__(self, width: int, classes: int, *, naive: bool, authors: bool) -> None:
        super().__init__()
        self.norm = layer_norm(width)
        self.stages = nn.ModuleList(
            conv_norm_relu(inputs, CHANNELS, 1 if naive else 3, bias=authors)
            for inputs in ([width] if naive else [width, *[CHANNELS] * 3])
        )
        self.classifier = conv(CHANNELS, classes, bias=True)
        self.factor = 2 if not naive else PATCH if authors else 4

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        x = to_bchw(self.norm(taps[-1]))
        for index, stage in enumerate(self.stages):
            x = stage(enlarged(x, 2) if index else x)
        return enlarged(self.classifier(x).float(), self.factor)


class Aggregating(nn.Module):
    """MLA: four streams, which are the running sums of the taps from the deepest up."""

    def __init__(self, width: int, classes: int, *, authors: bool) -> None:
        super().__init__()
        self.authors, half = authors, CHANNELS // 2
        self.norms = nn.ModuleList(layer_norm(width) for _ in range(4))
        self.narrowing = nn.ModuleList(conv_norm_relu(width, CHANNELS, 1) for _ in range(4))
        widths = ((CHANNELS, CHANNELS), (CHANNELS, half), (half, half))
        self.streams = nn.ModuleList(
            nn.Sequential(*(conv_norm_relu(*pair, 3) for pair in widths)) for _ in range(4)
        )
        self.classifier = conv(4 * half, classes, 3 if authors else 1, bias=True)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        parts = zip(self.narrowing, self.norms, taps, strict=True)
        narrow = [narrowing(to_bchw(norm(tap))) for narrowing, norm, tap in parts]
        sums = accumulate(reversed(narrow))
        streams = [stream(x) for stream, x in zip(self.streams, sums, strict=True)]
        if not self.authors:
            return enlarged(self.classifier(torch.cat(streams, 1)).float(), 4)
        x = enlarged(torch.cat(streams[::-1], 1), 4, corners=True)
        return self.classifier(x).float()


class Setr(SegmentationNetwork):
    """`classes` is a number, or the names. 150, 19 and 60 stand for the papers' data sets."""

    multiple = PATCH
    bytes_per_pixel = 2000

    def __init__(
        self,
        *,
        decoder: Decoder = "mla",
        authors: bool = False,
        classes: int | Sequence[str] = 150,
        width: int = 1024,
        depth: int = 24,
        grid: int = 32,
    ) -> None:
        super().__init__()
        count, window = classes if isinstance(classes, int) else len(classes), grid * PATCH
        if count in DATA_SETS:
            self.classes, framing = class_lists.published(DATA_SETS[count][0]), DATA_SETS[count][1]
        else:
            self.classes = class_lists.named([f"class {index}" for index in range(count)])
        if count not in DATA_SETS or framing.window != window:
            framing = Framing(window, 4 * window, window, window * 2 // 3)
        if not isinstance(classes, int):
            self.classes = class_lists.renamed(self.classes, classes)
        self.framing, aggregates = framing, decoder == "mla"
        self.encoder = ViT(
            width=width, depth=depth, patch=PATCH, grid=grid, class_token=not aggregates
        )
        self.decoder = (
            Aggregating(width, count, authors=authors)
            if aggregates
            else Progressive(width, count, naive=decoder == "naive", authors=authors)
        )

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        padded = F.pad(normalised(image), (0, -width % PATCH, 0, -height % PATCH))
        logits = self.decoder(self.encoder(padded))
        if logits.shape[-2:] == (height, width):
            return logits
        # As in mmsegmentation, the padding is squeezed in, not cropped off.
        return F.interpolate(logits, (height, width), mode="bilinear")


build = Setr


def recognise(shapes: Shapes) -> dict[str, Any] | None:
    if "backbone.pos_embed" not in shapes or "decode_head.conv_seg.weight" not in shapes:
        return None
    authors = "backbone.patch_embed.proj.weight" in shapes
    if any(".mla." in key for key in shapes):
        decoder = "mla"
    elif "decode_head.norm.weight" in shapes:
        deep = {"decode_head.conv_4.weight", "decode_head.up_convs.3.0.conv.weight"}
        decoder = "pup" if deep & shapes.keys() else "naive"
    else:
        return None
    _, positions, width = shapes["backbone.pos_embed"]
    layers = (re.match(r"backbone\.(?:layers|blocks)\.(\d+)\.", key) for key in shapes)
    return {
        "decoder": decoder,
        "authors": authors,
        "classes": shapes[f"decode_head.{_classifier(decoder, authors)}.weight"][0],
        "width": width,
        "depth": 1 + max(int(match[1]) for match in layers if match),
        "grid": math.isqrt(positions - 1),
    }


def _classifier(decoder: str, authors: bool) -> str:
    return {"naive": "conv_1", "pup": "conv_4", "mla": "cls"}[decoder] if authors else "conv_seg"


def rename_keys(state: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Either published layout -> ours, without the heads that serve training only."""
    rules = [
        (
            rf"^decode_head\.{_classifier(config['decoder'], config['authors'])}\.",
            "decoder.classifier.",
        ),
        (r"^backbone\.patch_embed\.proj(ection)?", "encoder.patch_embed"),
        (r"^backbone\.(layers|blocks)", "encoder.layers"),
        (r"^backbone\.(cls_token|pos_embed)", r"encoder.\1"),
        (r"\.ln(\d)", r".norm\1"),
        (r"attn\.attn\.in_proj_|attn\.qkv\.", "qkv."),
        (r"attn\.attn\.out_proj|attn\.proj", "proj"),
        (r"ffn\.layers\.0\.0|mlp\.fc1", "fc1"),
        (r"ffn\.layers\.1|mlp\.fc2", "fc2"),
        (r"^decode_head\.norm", "decoder.norm"),
        (r"^decode_head\.conv_(\d)", r"decoder.stages.\1.conv"),
        (r"^decode_head\.syncbn_fc_(\d)", r"decoder.stages.\1.bn"),
        (r"^(neck\.norm\.|backbone\.norm_)", "decoder.norms."),
        (r"^neck\.mla\.channel_proj", "decoder.narrowing"),
        (r"^neck\.mla\.feat_extract\.(\d)", r"decoder.streams.\1.0"),
    ]
    for tap in range(4):
        stream = f"decoder.streams.{3 - tap}"
        for offset, part in enumerate(("conv", "bn")):
            rules += [
                (
                    rf"^backbone\.mla\.mla_p{tap + 2}_1x1\.{offset}",
                    f"decoder.narrowing.{tap}.{part}",
                ),
                (rf"^backbone\.mla\.mla_p{tap + 2}\.{offset}", f"{stream}.0.{part}"),
                (rf"^decode_head\.mlahead\.head{tap + 2}\.{offset}", f"{stream}.1.{part}"),
                (rf"^decode_head\.mlahead\.head{tap + 2}\.{offset + 3}", f"{stream}.2.{part}"),
            ]
    targets = ["streams.\\1.1", "streams.\\1.2"] if config["decoder"] == "mla" else ["stages.\\1"]
    rules += [
        (rf"^decode_head\.up_convs\.(\d)\.{i}", f"decoder.{t}") for i, t in enumerate(targets)
    ]
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(("auxiliary_head.", "decode_head.conv_seg.")):
            renamed[key] = tensor
    # mmsegmentation 1.2 leaves this bias out.
    renamed.setdefault("encoder.patch_embed.bias", torch.zeros(config["width"]))
    return renamed
