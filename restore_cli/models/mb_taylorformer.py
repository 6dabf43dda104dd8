"""MB-TaylorFormer (Qiu et al., 2023): Restormer's U-Net with several branches in each stage."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Folding
from restore_cli.models.blocks import (
    GlobalAttention,
    TransformerBlock,
    conv,
    depthwise,
    mix_channels,
    summable,
)
from restore_cli.models.cells import Cell, map_cells
from restore_cli.models.deformable import deformable_depthwise
from restore_cli.models.layers.layout import to_bchw, to_bhwc, to_tokens
from restore_cli.models.products import gram, pointwise
from restore_cli.models.restormer import LEVELS, Local, UNet, holding
from restore_cli.models.shapes import Shapes, count

GATE_SIZES = {1: [3], 2: [3, 3], 4: [3, 3, 5, 5], 8: [3, 3, 5, 5, 5, 7, 7, 7]}
GUARD = 1e-6


class Gate(Folding[tuple[Tensor, Tensor, Tensor, Tensor]]):
    """MSAR: one number per head and pixel, from a convolution over the head's q and k.

    Convolutions with one output per group are slow. This is the same sum, as two depthwise
    convolutions and a 1x1 that adds up each head's channels.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.size = max(GATE_SIZES[heads])
        self.conv_list = nn.ModuleList(
            nn.Conv2d(2 * width // heads * group, group, size, groups=group)
            for size, group in Counter(GATE_SIZES[heads]).items()
        )

    def fold(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layers: list[Any] = list(self.conv_list)
        kernels = torch.cat(
            [F.pad(c.weight, [(self.size - c.kernel_size[0]) // 2] * 4) for c in layers]
        )
        on_q, on_k = (half.flatten(0, 1)[:, None] for half in kernels.chunk(2, 1))
        members = (
            torch.eye(len(kernels)).to(kernels).repeat_interleave(len(on_q) // len(kernels), 1)
        )
        return on_q, on_k, members, torch.cat([c.bias for c in layers])

    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        """(B, C, H, W) twice -> (B, H, W, heads)"""
        on_q, on_k, members, bias = self.folded()
        total = F.conv2d(q, on_q, padding=self.size // 2, groups=len(on_q))
        total += F.conv2d(k, on_k, padding=self.size // 2, groups=len(on_k))
        return F.linear(to_bhwc(total), members, bias).sigmoid()


class TaylorAttention(GlobalAttention):
    """Softmax attention to first order: (sum v + q . sum k v) / (N + q . sum k)."""

    def __init__(self, width: int, heads: int, qk_norm: float) -> None:
        super().__init__(width, heads)
        self.qk_norm = qk_norm
        self.refine_att = Gate(width, heads)
        self.halo = 1 + self.refine_att.size // 2

    def scaled(self, x: Tensor) -> Tensor:
        heads = to_bhwc(x).unflatten(-1, (self.heads, -1))
        norm = torch.linalg.vector_norm(heads, dim=-1, keepdim=True)
        factors = (norm[..., 0] / self.qk_norm + GUARD).reciprocal()
        return self.times(x, to_bchw(factors.clamp_max(torch.finfo(x.dtype).max)))

    def times(self, x: Tensor, factors: Tensor) -> Tensor:
        """Each head by its own factor. A 1x1 repeats those faster than broadcasting does."""
        return pointwise(factors, self.refine_att.folded()[2].T[..., None, None]).mul_(x)

    def scan(self, cell: Cell, x: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        to_q, to_k, to_v = self.folded()
        q, k = self.scaled(to_q(x)), self.scaled(to_k(x))
        gate = to_bchw(self.refine_att(q, k))
        k, v = (summable(to_tokens(cell.trim(part))) for part in (k, to_v(x)))
        pixels = torch.full((), k.shape[1], device=k.device)
        return (q, gate), (gram(v, k), k.sum(1), v.sum(1), pixels)

    def mixer(self, *sums: Tensor) -> Callable[..., Tensor]:
        *totals, pixels = sums
        vk, k_mean, v_mean = (total / pixels for total in totals)
        members = self.refine_att.folded()[2]
        gain = members.float().T @ self.temperature.float().view(-1, 1)
        numerator = (vk * (members.T @ members) * gain).to(members.dtype)
        offset = (v_mean * gain.T).to(members.dtype)
        denominator = (k_mean[:, None] * members).to(members.dtype)

        def attend(q: Tensor, gate: Tensor) -> Tensor:
            scale = gate / (mix_channels(q, denominator) + 1)
            return self.project_out(self.times(mix_channels(q, numerator, offset), scale))

        return attend


class DeformableEmbedding(nn.Module):
    def __init__(self, width: int, offset_limit: int) -> None:
        super().__init__()
        self.limit = offset_limit
        self.offset_generator = nn.Sequential(depthwise(width), conv(width, 18))
        self.dcn = depthwise(width)
        self.pwconv = conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        def embed(x: Tensor) -> Tensor:
            x = deformable_depthwise(x, self.offset_generator(x), self.dcn.weight, self.limit)
            return F.hardswish(self.pwconv(x))

        return map_cells(embed, x, halo=self.limit + 1, side=128)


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

        def add(x: Tensor, *branches: Tensor) -> Tensor:
            for branch, weight in zip(branches, weights, strict=True):
                x = x.addcmul(branch, weight)
            return x

        return map_cells(add, x, *branches)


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
                embeddings.append(holding(patch_conv=DeformableEmbedding(width, offset_limit)))
                blocks = nn.Sequential(*(block() for _ in range(depths[index])))
                stacks.append(holding(MHCA_layers=blocks))
            self.add_module(f"patch_embed_{name}", holding(patch_embeds=embeddings))
            self.add_module(name, holding(mhca_blks=stacks, aggregate=Fusion(width, len(stacks))))

        def resampler(inputs: int, outputs: int) -> nn.Module:
            return holding(body=Local(depthwise(inputs), conv(inputs, outputs)))

        self.patch_embed = holding(proj=conv(3, widths[0], 3))
        for index, name in enumerate(LEVELS):
            add_stage(name, index, widths[index])
        for index, level in enumerate((1, 2, 3)):
            here, below = widths[index : index + 2]
            self.add_module(f"down{level}_{level + 1}", resampler(here, below // 4))
            self.add_module(f"up{level + 1}_{level}", resampler(below, here * 4))
            if level > 1:
                self.add_module(f"reduce_chan_level{level}", nn.Sequential(conv(2 * here, here)))
            add_stage(f"decoder_level{level}", index, here if level > 1 else 2 * here)
        add_stage("refinement", 0, 2 * widths[0])
        self.output = nn.Sequential(conv(2 * widths[0], 3, 3))

    def stage(self, name: str, x: Tensor) -> Tensor:
        embedded, branches = x, []
        for branch in range(len(list(self.get_submodule(f"{name}.mhca_blks").children()))):
            embedded = self.layer(f"patch_embed_{name}.patch_embeds.{branch}.patch_conv", embedded)
            branches.append(self.layer(f"{name}.mhca_blks.{branch}.MHCA_layers", embedded))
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
