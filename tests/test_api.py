import numpy as np
import pytest
import torch
from conftest import FILES, decibels, noisy, photo, restorer_for, tiny
from PIL import Image
from skimage import data

import restore_cli


@pytest.fixture(scope="module")
def denoise():
    return restore_cli.load("denoise")


def test_each_kind_of_image_comes_back_as_itself(denoise):
    pixels = noisy(photo())
    expected = denoise(pixels)
    Image.fromarray(pixels).save("a.png")
    assert np.array_equal(denoise("a.png").pixels, expected)
    assert np.array_equal(denoise(Image.fromarray(pixels)), expected)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    assert np.array_equal(denoise(tensor).permute(1, 2, 0), expected)
    batch = denoise(torch.stack([tensor, tensor]) / 255)
    assert batch.shape == (2, 3, 64, 96)
    assert decibels(batch[1].permute(1, 2, 0) * 255, expected) > 55
    assert denoise(pixels[::-1, ::2, 0]).shape == (64, 48)
    assert np.array_equal(pixels, noisy(photo())), "the input was changed"


def test_a_pil_image_is_turned_upright_once(denoise):
    with Image.open(FILES / "camera_orient6_adobergb.jpg") as image:
        result = denoise(image)
        assert result.info["icc_profile"] == image.info["icc_profile"]
    assert result.size == (64, 96)
    assert result.getexif().get(274, 1) == 1


@pytest.mark.parametrize("clean", [data.chelsea(), data.camera()[:300]], ids=["colour", "grey"])
def test_lite_removes_noise_and_leaves_clean_photos_alone(denoise, clean):
    assert decibels(denoise(noisy(clean)), clean) > 30
    assert decibels(denoise(clean), clean) > 38


def test_unclipped_noise_is_not_mistaken_for_highlights(denoise):
    clean = photo(128, 128) / np.float32(255)
    result = denoise(clean + np.random.default_rng(0).normal(0, 50 / 255, clean.shape))
    assert 0 <= result.min() <= result.max() <= 1
    assert denoise(clean * 2).max() > 1.8


@pytest.mark.parametrize("task", ["denoise", "deblur", "derain", "dehaze"])
@pytest.mark.parametrize("level", [0, 3, 255])
def test_flat_pictures_stay_flat(task, level):
    result = restore_cli.load(task, "lite")(np.full((96, 96, 3), level, np.uint8))
    assert decibels(result, level) > 36


def test_strength_mixes_input_and_result(denoise):
    pixels = noisy(photo())
    assert np.array_equal(restore_cli.load("denoise", strength=0)(pixels), pixels)
    half = restore_cli.load("denoise", strength=0.5)(pixels)
    assert np.abs(half - (pixels / 2 + denoise(pixels) / 2)).max() <= 1


def test_hidden_colour_cannot_bleed(denoise):
    pixels = np.dstack([noisy(photo()), np.full((64, 96), 255, np.uint8)])
    pixels[20:40, 30:] = (255, 0, 255, 0)
    other = np.where(pixels[..., 3:] == 0, 0, pixels)
    visible = pixels[..., 3] > 0
    assert np.array_equal(denoise(pixels)[visible], denoise(other)[visible])
    assert decibels(denoise(pixels)[:12, :, :3], denoise(noisy(photo()))[:12]) > 38


def test_a_grey_model_keeps_colour():
    restorer, pixels = restorer_for(tiny("restormer", in_channels=1, out_channels=1)), photo()
    result = restorer(restore_cli.Picture(pixels))
    assert np.array_equal(result.pixels[..., 2], restorer(pixels[..., 2]))
    assert "grey" in result.notes[0]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((3, 20, 20), np.uint8), "shape"),
        (np.zeros((0, 5), np.uint8), "shape"),
        (np.zeros((5, 5), complex), "complex"),
    ],
)
def test_unusable_arrays_are_refused(denoise, array, words):
    with pytest.raises(restore_cli.ImageError, match=words):
        denoise(array)


def test_only_an_unnamed_default_falls_back_to_lite():
    with pytest.warns(UserWarning, match="Using lite"):
        assert restore_cli.load("deblur").name == "lite"
    with pytest.raises(restore_cli.DownloadError):
        restore_cli.load("deblur", "restormer")
