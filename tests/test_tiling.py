from itertools import pairwise

import numpy as np
import pytest
import torch
from conftest import Scripted, decibels, noisy, photo, restorer_for
from hypothesis import given, settings
from hypothesis import strategies as st

import restore_cli
from restore_cli.inference import tiling
from restore_cli.models.base import Network
from restore_cli.models.uformer import Uformer
from restore_cli.weights import catalog, checkpoint


@settings(max_examples=120)
@given(
    data=st.data(),
    height=st.integers(1, 110),
    width=st.integers(1, 110),
    channels=st.integers(1, 4),
    tile=st.integers(16, 80),
    dtype=st.sampled_from([np.uint8, np.uint16, np.float32]),
)
def test_an_identity_model_returns_the_input_exactly(data, height, width, channels, tile, dtype):
    overlap = data.draw(st.integers(0, tile - 1))
    white = 1 if dtype == np.float32 else np.iinfo(dtype).max
    pixels = (np.random.default_rng(tile).random((height, width, channels)) * white).astype(dtype)
    result = restorer_for(Scripted(), tile=tile, overlap=overlap)(pixels)
    assert result.dtype == dtype
    assert np.array_equal(result, pixels)


@settings(max_examples=300)
@given(
    length=st.integers(1, 9000),
    tile=st.integers(256, 2000),
    overlap=st.integers(0, 128),
    traits=st.sampled_from([Network, Uformer]),
)
def test_tiles_are_equal_aligned_and_cover_the_length(length, tile, overlap, traits):
    spans = tiling.spans(length, tile=tile, overlap=overlap, traits=traits)
    assert (spans[0].start, spans[-1].stop) == (0, length)
    sizes = [span.stop - span.start for span in spans]
    assert max(sizes) <= tile
    assert max(sizes) - min(sizes) < traits.alignment
    assert all(span.start % traits.alignment == 0 for span in spans)
    assert all(a.start < b.start <= a.stop - overlap for a, b in pairwise(spans))


def test_every_pixel_gets_the_change_once():
    brighten = restorer_for(Scripted(lambda x: torch.full_like(x, 0.2)), tile=32, overlap=20)
    assert np.all(brighten(np.full((101, 77, 3), 100, np.uint8)) == 151)


def test_the_plan_fits_the_memory_and_wastes_little():
    roomy, tight = (
        tiling.plan(3000, 4000, Network, pixel_bytes=4000, memory=memory)
        for memory in (1 << 35, 1 << 28)
    )
    assert len(roomy.boxes) * np.prod(roomy.tile_shape) < 1.08 * 12e6
    assert np.prod(tight.tile_shape) * tight.together * 4000 <= 1 << 28


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (500, 3), (1, 40), (9, 2)])
@pytest.mark.parametrize("task", ["denoise", "deblur", "derain", "dehaze"])
def test_any_size_works(task, shape):
    pixels = np.full((*shape, 3), 120, np.uint8)
    assert restore_cli.load(task, "lite", tile=64)(pixels).shape == pixels.shape


def half_sky(height, width):
    sky = np.linspace((70, 120, 200), (190, 210, 235), height // 2)[:, None].repeat(width, 1)
    return np.vstack([sky.astype(np.uint8), photo(height - height // 2, width)])


def test_tiled_lite_leaves_no_seam_in_a_noisy_sky():
    pixels = noisy(half_sky(520, 700)[:260])
    whole, tiled = (restore_cli.load("denoise", tile=tile)(pixels) for tile in (0, 264))
    assert decibels(whole, tiled) > 48


def test_tiled_lite_agrees_with_the_whole_picture():
    pixels = noisy(half_sky(520, 700))
    whole, tiled = (restore_cli.load("denoise", tile=tile)(pixels) for tile in (0, 256))
    assert decibels(whole, tiled) > 48


class SceneBlind(Network):
    """The trained dehazer as an ordinary network, which judges whatever it is shown."""

    def __init__(self):
        super().__init__()
        self.inner = checkpoint.load(catalog.find("dehaze", "lite").path).network

    def forward(self, image):
        return self.inner(image)


def test_tiles_share_one_view_of_the_haze():
    hazy = (half_sky(600, 800) * 0.5 + 110).astype(np.uint8)
    whole = restorer_for(SceneBlind(), tile=0)(hazy)
    blind = restorer_for(SceneBlind(), tile=256)(hazy)
    guided = restorer_for(SceneBlind(), tile=256, needs_scene=True)(hazy)
    assert decibels(guided[:280], whole[:280]) > max(40, decibels(blind[:280], whole[:280]) + 10)
    assert decibels(restore_cli.load("dehaze", tile=128)(hazy), whole) > 45
