"""Each kernel is held to its layer's definition, for any size, width and batch."""

import pytest
import torch
from guarded import GuardedLibrary
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from restore_cli.kernels import library, target
from restore_cli.kernels.swap import Swap
from restore_cli.models.layers.convolution import ResidualBlock, Upsample
from restore_cli.models.layers.transformer import (
    ChannelAttention,
    NeighbourhoodAttention,
    TransformerBlock,
)
from restore_cli.models.layers.vit import ViTBlock
from restore_cli.models.mb_taylorformer import DeformableEmbedding, TaylorAttention
from restore_cli.models.uformer import WindowBlock

HOST = target.host()
# What the processor lacks is emulated, so every machine tests the layouts of all the others.
OTHER = HOST._replace(lanes=8 if HOST.lanes == 16 else 16)
WIDE = HOST._replace(lanes=16)
TARGETS = {"host": (HOST, HOST), "other": (OTHER, OTHER), "bf16": (WIDE, WIDE._replace(bf16=True))}

quick = settings(max_examples=20)
cases = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 2),
        "height": st.integers(1, 19),
        "columns": st.one_of(st.integers(1, 14), st.integers(60, 135)),
        "at_end": st.booleans(),
    }
)
widths = st.one_of(st.integers(1, 20), st.integers(21, 100))


@pytest.fixture(scope="module", params=TARGETS)
def libraries(request):
    return library.load(*TARGETS[request.param])


def randomised(layer):
    torch.manual_seed(0)
    for name, parameter in layer.requires_grad_(False).named_parameters():
        if parameter.ndim == 1 or any(x in name for x in ("temperature", "table", "modulator")):
            parameter += 0.3 * torch.randn_like(parameter)
    return layer.eval()


def check(libraries, layer, *inputs, at_end=True):
    holder = nn.ModuleList([randomised(layer)])
    (swapped,) = Swap(*(GuardedLibrary(x, at_end) for x in libraries))(holder)
    assert any(type(m).__module__.startswith("restore_cli.kernels") for m in swapped.modules())
    with torch.inference_mode():
        result, expected = swapped(*inputs), layer(*inputs)
    tolerance = (2e-2 if libraries[1].target.bf16 else 1e-5) * max(1, float(expected.abs().max()))
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)


def check_map(libraries, layer, width, batch, height, columns, at_end):
    x = torch.randn(batch, width, height, columns, generator=torch.Generator().manual_seed(width))
    check(libraries, layer, x, at_end=at_end)


@quick
@given(cases, widths, widths, st.sampled_from([(1, 1, 0), (3, 1, 1), (2, 2, 1), (4, 2, 2)]))
def test_convolution(libraries, case, inputs, outputs, geometry):
    check_map(libraries, nn.Conv2d(inputs, outputs, *geometry), inputs, **case)


@quick
@given(cases, widths, st.integers(1, 25), st.sampled_from([nn.ReLU(), nn.PixelShuffle(2)]))
def test_convolution_with_what_follows(libraries, case, inputs, outputs, last):
    norm = nn.BatchNorm2d(4 * outputs)
    norm.running_mean += 0.3
    layers = nn.Sequential(nn.Conv2d(inputs, 4 * outputs, 3, padding=1), norm, last)
    check_map(libraries, layers, inputs, **case)


@quick
@given(cases, widths)
def test_residual_block(libraries, case, width):
    check_map(libraries, ResidualBlock(width), width, **case)


@quick
@given(cases, widths, widths)
def test_upsampling(libraries, case, inputs, outputs):
    check_map(libraries, nn.ConvTranspose2d(inputs, outputs, 2, 2), inputs, **case)
    batch, height, columns, at_end = (case[key] for key in ("batch", "height", "columns", "at_end"))
    x = torch.randn(batch, inputs, height, columns)
    skip = torch.randn(batch, outputs, 2 * height, 2 * columns)
    check(libraries, Upsample(inputs, outputs), x, skip, at_end=at_end)


@pytest.mark.parametrize(
    "attention",
    [
        ChannelAttention,
        lambda *sizes: NeighbourhoodAttention(*sizes, window=4),
        lambda *sizes: TaylorAttention(*sizes, qk_norm=0.5),
    ],
    ids=["channel", "neighbourhood", "taylor"],
)
@quick
@given(cases, st.sampled_from([1, 2, 4, 8]), st.integers(7, 35), st.booleans())
def test_transformer_block(libraries, attention, case, heads, head, bias):
    width = heads * (head // 3 if heads > 2 else head)
    check_map(libraries, TransformerBlock(attention(width, heads), norm_bias=bias), width, **case)


@quick
@given(cases, st.integers(1, 3), st.integers(5, 33), st.sampled_from([0, 4]), st.booleans())
def test_window_block(libraries, case, heads, head, shift, modulated):
    width = heads * head
    case |= {side: 8 * (1 + case[side] // 10) for side in ("height", "columns")}
    block = WindowBlock(width, heads, 2 * width + 1, shift=shift, modulated=modulated)
    check_map(libraries, block, width, **case)


@quick
@given(cases, widths)
def test_deformable_embedding(libraries, case, width):
    embedding = DeformableEmbedding(width, 3)
    embedding.offset_generator[1].weight.data *= 6  # so that some offsets reach the limit
    check_map(libraries, embedding, width, **case)


@pytest.mark.parametrize("tokens", [1, 250])
def test_vit_block(libraries, tokens):
    if libraries[1].target.bf16 and not HOST.has("avx512bf16"):
        pytest.skip("oneDNN has no bf16 on this processor")
    check(libraries, ViTBlock(128), torch.randn(2, tokens, 128))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_a_number_stays_so_and_within_the_arrays(libraries, value):
    x = torch.randn(1, 24, 8, 8)
    x[0, 3, 7, 7] = value
    taylor = TransformerBlock(TaylorAttention(24, 2, 0.5), norm_bias=False)
    window = WindowBlock(24, 2, 48, shift=4, modulated=False)
    layers = nn.ModuleList([DeformableEmbedding(24, 3), ResidualBlock(24), taylor, window])
    for layer in Swap(*(GuardedLibrary(x, True) for x in libraries))(randomised(layers)):
        assert not layer(x).isfinite().all()


@pytest.mark.parametrize("x", [torch.ones(1, 9, 4, 4), torch.ones(1, 8, 4, 4).double()])
def test_a_wrong_map_never_reaches_a_kernel(libraries, x):
    (layer,) = Swap(*libraries)(randomised(nn.ModuleList([ResidualBlock(8)])))
    with pytest.raises(ValueError, match=r"Expected float32 \(B, 8, H, W\)"):
        layer(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "machine"),
    [
        (target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 8, False), 183),
        (target.Target("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bf16", 16, True), 62),
    ],
)
def test_compiles_for_other_processors(other, machine):
    code = library.compile_for(other)
    assert (code[:4], code[18]) == (b"\x7fELF", machine)
