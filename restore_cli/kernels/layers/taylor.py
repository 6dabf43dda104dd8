"""MB-TaylorFormer's block and its deformable embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.kernels.layers.packing import pack_layer, pack_taps, pad_parts, with_bias
from restore_cli.kernels.layers.regions import checked, each_region, regions
from restore_cli.kernels.layers.transformer import WIDEST, FusedBlock
from restore_cli.kernels.library import Library
from restore_cli.models.layers.layout import to_bchw
from restore_cli.models.layers.transformer import TransformerBlock
from restore_cli.models.mb_taylorformer import GUARD, DeformableEmbedding


def _bordered(*shape: int, border: int) -> Tensor:
    """An empty (..., H, W, C) view, within a border of zeros."""
    *lead, height, columns, width = shape
    whole = torch.empty(*lead, height + 2 * border, columns + 2 * border, width)
    for edge in (slice(border), slice(-border, None)):
        whole[..., edge, :, :] = whole[..., edge, :] = 0
    return whole[..., border:-border, border:-border, :]


class TaylorBlock(FusedBlock):
    def __init__(self, library: Library, block: TransformerBlock) -> None:
        super().__init__(library, block)
        attention: Any = block.attn
        convolutions = attention.refine_att.conv_list
        self.size = max(layer.kernel_size[0] for layer in convolutions)
        gates = [F.pad(c.weight, [(self.size - c.kernel_size[0]) // 2] * 4) for c in convolutions]
        self.gates = pad_parts(torch.cat(gates), 2, library.target, 1).movedim(1, 3).contiguous()
        self.biases = torch.cat([layer.bias for layer in convolutions])
        self.constants = torch.tensor([1 / attention.qk_norm, GUARD])
        gains = attention.temperature.flatten().repeat_interleave(self.head)
        self.layer = pack_layer(self.closing * gains, None, library.target)

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batch, height, columns, _ = x.shape
        qk = _bordered(batch, self.heads, height, columns, 2 * self.head, border=self.size // 2)
        strides = 4 * qk.stride(1), 4 * qk.stride(2)
        sums = self.scan("taylor_scan", x, [(self.constants, picture, *strides) for picture in qk])
        means = sums / (height * columns)
        numerators = pack_layer(means[:, :, :-2], means[:, :, -2], self.library.target)
        k_means, mixed = means[:, :, -1].contiguous(), self.new_operands(x)
        sizes, gate = (*strides, columns, self.heads), (self.gates, self.size, self.biases)
        each_region(
            lambda i, region: self.library.call(
                "taylor_mix", qk[i], *sizes, numerators[i], 4 * numerators.stride(1), k_means[i],
                *gate, mixed[i], *region,
            ),
            batch,
            regions(height, columns, widest=WIDEST),
        )  # fmt: skip
        return mixed, self.layer


class Deformable(nn.Module):
    def __init__(self, library: Library, embedding: DeformableEmbedding) -> None:
        super().__init__()
        if library.target.bf16:
            raise ValueError("Offsets need float32.")
        self.library, self.width, self.limit = library, embedding.dcn.in_channels, embedding.limit
        pairs: Any = embedding.offset_generator, (embedding.dcn, embedding.pwconv)
        self.weights = []
        for taps, layer in pairs:
            self.weights.append(pack_taps(with_bias(taps), library.target))
            self.weights.append(pack_layer(layer.weight.flatten(1), None, library.target))

    def forward(self, x: Tensor) -> Tensor:
        x, lanes = checked(x, self.width), self.library.target.lanes
        padded = _bordered(*x.shape[:3], self.width + -self.width % lanes, border=self.limit + 2)
        padded[..., : self.width], padded[..., self.width :] = x, 0
        out, sizes = torch.empty_like(x), (4 * padded.stride(1), *x.shape[2:], self.limit)
        each_region(
            lambda i, region: self.library.call(
                "deformable_embedding", padded[i], *sizes, *self.weights, out[i], *region
            ),
            len(x),
            regions(*x.shape[1:3], widest=WIDEST // 2),
        )
        return to_bchw(out)
