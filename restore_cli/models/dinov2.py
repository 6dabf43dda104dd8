"""DINOv2 (Oquab et al., 2023) as an encoder, from the keys of Hugging Face's files."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli.models.base import Network
from restore_cli.models.layers.vit import STRIDE, ViT, normalised
from restore_cli.models.shapes import Shapes

PATCH = 14


class Dinov2(Network):
    """(B, 3, H, W) -> (B, 4 * width, H / 16, W / 16): four layers' features, each normalised.

    The picture is reduced by 14/16 first, so that a decoder can get back to it by doubling.
    """

    is_encoder = True

    def __init__(self, *, width: int = 384, depth: int = 12, grid: int = 37) -> None:
        super().__init__()
        self.vit = ViT(width=width, depth=depth, patch=PATCH, grid=grid, stretching="bicubic")

    def forward(self, image: Tensor) -> Tensor:
        size = [side // STRIDE * PATCH for side in image.shape[-2:]]
        taps = self.vit(normalised(F.interpolate(image, size, mode="bicubic")))
        return torch.cat([F.layer_norm(tap, tap.shape[3:]) for tap in taps], 3).permute(0, 3, 1, 2)


build = Dinov2


def recognise(shapes: Shapes) -> dict[str, Any] | None:
    if "encoder.layer.0.layer_scale1.lambda1" not in shapes:
        return None
    _, positions, width = shapes["embeddings.position_embeddings"]
    depth = sum(key.endswith("layer_scale1.lambda1") for key in shapes)
    return {"width": width, "depth": depth, "grid": math.isqrt(positions - 1)}


def rename_keys(state: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Joins q, k and v, and folds each layer scale into the projection before it."""
    ours = {
        "cls_token": state["embeddings.cls_token"],
        "pos_embed": state["embeddings.position_embeddings"],
    }
    for kind in ("weight", "bias"):
        ours[f"patch_embed.{kind}"] = state[f"embeddings.patch_embeddings.projection.{kind}"]
        for index in range(config["depth"]):
            old, new = f"encoder.layer.{index}", f"layers.{index}"
            qkv = (f"{old}.attention.attention.{name}.{kind}" for name in ("query", "key", "value"))
            ours[f"{new}.qkv.{kind}"] = torch.cat([state[key] for key in qkv])
            for name, theirs in (("norm1", "norm1"), ("norm2", "norm2"), ("fc1", "mlp.fc1")):
                ours[f"{new}.{name}.{kind}"] = state[f"{old}.{theirs}.{kind}"]
            for n, name, theirs in ((1, "proj", "attention.output.dense"), (2, "fc2", "mlp.fc2")):
                scale = state[f"{old}.layer_scale{n}.lambda1"]
                scale = scale[:, None] if kind == "weight" else scale
                ours[f"{new}.{name}.{kind}"] = state[f"{old}.{theirs}.{kind}"] * scale
    return {f"vit.{key}": tensor for key, tensor in ours.items()}
