"""MB-TaylorFormer (Qiu et al., 2023): Restormer's U-Net with several branches in each stage."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.layers.convolution import (
    conv,
    depthwise,
    named,
)
from restore_cli.models.layers.deformable import deformable_depthwise
from restore_cli.models.layers.layout import to_bchw, to_bhwc, to_tokens
from restore_cli.models.layers.transformer import (
    ConvAttention,
    TransformerBlock,
)
from restore_cli.models.layers.unet import LEVELS, UNet
from restore_cli.models.shapes import Shapes, count

GATE_SIZES = {1: [3], 2: [3, 3], 4: [3, 3, 5, 5], 8: [3, 3, 5, 5, 5, 7, 7, 7]}
GUARD = 1e-6


class Gate(nn.Module):
    """MSAR: one number per head and pixel, from a convolution over the head's q and k."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.groups = Counter(GATE_SIZES[heads])
        self.conv_list = nn.ModuleList(
            nn.Conv2d(2 * width // heads * group, group, size, padding=size // 2, groups=group)
            for size, group in self.groups.items()
        )

    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        """(B, H, W, heads, C) twice -> (B, H, W, heads, 1)"""
        groups = torch.cat([q, k], -1).split(list(self.groups.values()), 3)
        logits = [
            to_bhwc(layer(to_bchw(group.flatten(3).contiguous())))
            for layer, group in zip(self.conv_list, groups, strict=True)
        ]
        return torch.cat(logits, 3).sigmoid()[..., None]


class TaylorAttention(ConvAttention):
    """Softmax attention to first order: (sum v + q . sum k v) / (N + q . sum k)."""

    def __init__(self, width: int, heads: int, qk_norm: float) -> None:
        super().__init__(width, heads)
        self.qk_norm = qk_norm
        self.refine_att = Gate(width, heads)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype, pixels = v.dtype, v.shape[2] * v.shape[3]
        # In float32, since the guard and the sums over all pixels lie outside fp16's range.
        q, k, v = (to_bhwc(x).unflatten(3, (self.heads, -1)).float() for x in (q, k, v))
        q, k = (x / (x.norm(dim=-1, keepdim=True) / self.qk_norm + GUARD) for x in (q, k))
        kv = torch.einsum("byxhk,byxhv->bhkv", k, v)
        numerator = v.sum((1, 2), keepdim=True) + torch.einsum("byxhk,bhkv->byxhv", q, kv)
        denominator = pixels + (q * k.sum((1, 2), keepdim=True)).sum(-1, keepdim=True)
        gain = self.temperature[:, 0] * self.refine_att(q.to(dtype), k.to(dtype))
        return (numerator * (gain / denominator)).flatten(3).to(dtype)


class DeformableEmbedding(nn.Module):
    def __init__(self, width: int, offset_limit: int) -> None:
        super().__init__()
        self.limit = offset_limit
        self.offset_generator = nn.Sequential(depthwise(width), conv(width, 18))
        self.dcn = depthwise(width)
        self.pwconv = conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = deformable_depthwise(x, self.offset_generator(x), self.dcn.weight, self.limit)
        return F.hardswish(self.pwconv(x))


class Fusion(nn.Module):
    """SKFF: a weighted sum of the branches, with weights per channel from their global mean."""

    def __init__(self, width: int, branches: int) -> None:
        super().__init__()
        narrow = max(width // 8, 4)
        self.conv_du = nn.Sequential(conv(width, narrow), nn.PReLU())
        self.fcs = nn.ModuleList(conv(narrow, width) for _ in range(branches))

    def forward(self, x: Tensor, branches: list[Tensor]) -> Tensor:
        means = [to_tokens(branch).mean(1, dtype=torch.float32) for branch in branches]
        summary = self.conv_du(torch.stack(means).sum(0).to(x.dtype)[..., None, None])
        weights = torch.stack([fc(summary) for fc in self.fcs]).softmax(0)
        x = x.addcmul(branches[0], weights[0])
        for branch, weight in zip(branches[1:], weights[1:], strict=True):
            x.addcmul_(branch, weight)
        return x


class MBTaylorFormer(UNet):
    bytes_per_pixel = 2000

    def __init__(
        self,
        widths: Sequence[int] = (24, 48, 72, 96),
        depths: Sequence[int] = (2, 3, 3, 4),
        branches: Sequence[int] = (2, 2, 2, 2),
        heads: Sequence[int] = (1, 2, 4, 8),
        qk_norm: float = 0.5,
        offset_limit: int = 3,
    ) -> None:
        super().__init__()

        def add_stage(name: str, index: int, width: int) -> None:
            def block() -> TransformerBlock:
                return TransformerBlock(
                    TaylorAttention(width, heads[index], qk_norm), norm_bias=False
                )

            embeddings, stacks = nn.ModuleList(), nn.ModuleList()
            for _ in range(branches[index]):
                embeddings.append(named(patch_conv=DeformableEmbedding(width, offset_limit)))
                blocks = nn.Sequential(*(block() for _ in range(depths[index])))
                stacks.append(named(MHCA_layers=blocks))
            self.add_module(f"patch_embed_{name}", nn.ModuleDict({"patch_embeds": embeddings}))
            self.add_module(
                name, nn.ModuleDict({"mhca_blks": stacks, "aggregate": Fusion(width, len(stacks))})
            )

        def resampler(inputs: int, outputs: int, shuffle: nn.Module) -> nn.Module:
            return named(body=nn.Sequential(depthwise(inputs), conv(inputs, outputs), shuffle))

        self.patch_embed = named(proj=conv(3, widths[0], 3))
        for index, name in enumerate(LEVELS):
            add_stage(name, index, widths[index])
        for index, level in enumerate((1, 2, 3)):
            here, below = widths[index : index + 2]
            self.add_module(
                f"down{level}_{level + 1}", resampler(here, below // 4, nn.PixelUnshuffle(2))
            )
            self.add_module(
                f"up{level + 1}_{level}", resampler(below, here * 4, nn.PixelShuffle(2))
            )
            if level > 1:
                self.add_module(f"reduce_chan_level{level}", nn.Sequential(conv(2 * here, here)))
            add_stage(f"decoder_level{level}", index, here if level > 1 else 2 * here)
        add_stage("refinement", 0, 2 * widths[0])
        self.output = nn.Sequential(conv(2 * widths[0], 3, 3))

    def stage(self, name: str, x: Tensor) -> Tensor:
        embedded, branches = x, []
        for branch in range(len(list(self.get_submodule(f"{name}.mhca_blks").children()))):
            embedded = self.layer(f"patch_embed_{name}.patch_embeds.{branch}", embedded)
            branches.append(self.layer(f"{name}.mhca_blks.{branch}", embedded))
        return self.get_submodule(f"{name}.aggregate")(x, branches)


build = MBTaylorFormer


def recognise(shapes: Shapes) -> dict[str, Any] | None:
    if "latent.mhca_blks.0.MHCA_layers.0.attn.refine_att.conv_list.0.weight" not in shapes:
        return None
    stacks = [f"{level}.mhca_blks.0.MHCA_layers" for level in LEVELS]
    return {
        "widths": [shapes[f"{stack}.0.norm1.body.weight"][0] for stack in stacks],
        "depths": [count(shapes, stack) for stack in stacks],
        "branches": [count(shapes, f"{level}.mhca_blks") for level in LEVELS],
        "heads": [shapes[f"{stack}.0.attn.temperature"][0] for stack in stacks],
    }
