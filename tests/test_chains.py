import gc
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from conftest import Scripted, decibels, noisy, photo, restorer_for
from test_segment import ByColour, segmenter

import restore_cli
from restore_cli import Chain, ImageError, Picture, UsageError


def adding(levels, **options):
    return restorer_for(Scripted(lambda x: torch.full_like(x, levels / 255)), **options)


def test_a_chain_rounds_once_and_counts_all_of_its_tiles():
    picture, heard = Picture(photo().clip(0, 200)), []
    step = adding(0.4, tile=48)
    assert np.array_equal(step(picture).pixels, picture.pixels)
    result = Chain([step] * 5).restore(picture, on_progress=lambda *tiles: heard.append(tiles))
    assert np.array_equal(result.picture.pixels, picture.pixels + 2)
    assert result.change_db == pytest.approx(decibels(2, 0), abs=0.01)
    assert result.tiles == 5 * step.restore(picture).tiles
    assert heard == sorted(heard) and heard[-1] == (result.tiles, result.tiles)


def test_a_chain_is_its_steps_in_order_and_a_crop_sees_the_scene():
    denoise, idle, dehaze = (
        restore_cli.load(task, "lite", strength=strength)
        for task, strength in (("denoise", 1), ("deblur", 0), ("dehaze", 1))
    )
    chain, pixels = denoise.then(idle).then(dehaze), noisy(photo() * 0.5 + 110, 10)
    result = chain.restore(Picture(pixels))
    assert result.steps == ("denoise", "dehaze")
    assert np.abs(chain(pixels) - 255 * dehaze(denoise(pixels / 255))).max() < 0.6
    part = chain.restore(Picture(pixels), crop=(50, 10, 30, 20)).picture
    assert np.array_equal(part.pixels, result.picture.pixels[10:30, 50:80])
    assert dehaze.then(denoise).restore(Picture(pixels), crop=(5, 1, 30, 20)).picture.size == (
        30,
        20,
    )


@pytest.mark.parametrize("models", [[], [segmenter()]])
def test_a_chain_takes_only_restorers(models):
    with pytest.raises(UsageError, match="restore pictures"):
        Chain(models)


def test_strength_above_one_leaves_less_noise():
    grain = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 25, (96, 96, 3)), (0, 0), 1)
    pixels = (grain + 128).astype(np.uint8)
    results = [
        restore_cli.load("denoise", strength=s).restore(Picture(pixels)) for s in (1, 1.5, 2)
    ]
    usual, more, most = (result.picture.pixels.std() for result in results)
    assert usual > more > most
    assert results[2].steps == ("denoise",)


@pytest.mark.parametrize(
    "model", [lambda f: restorer_for(Scripted(f)), lambda f: segmenter(ByColour(f))]
)
def test_any_error_in_a_tile_is_the_pictures_failure(model):
    def broken(_):
        raise IndexError("no such channel\nand a page of detail")

    with pytest.raises(ImageError, match=r"^the model failed: no such channel$"):
        model(broken)(photo())


def test_the_callers_own_error_is_left_alone():
    def impatient(done, _):
        if done:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        adding(1).restore(Picture(photo()), on_progress=impatient)


def test_one_step_makes_no_float_copy_and_keeps_nothing():
    picture, step = Picture(photo(1200, 1200)), adding(1, tile=128)
    gc.disable()
    tracemalloc.start()
    try:
        step(picture)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < 3 * picture.pixels.nbytes
    assert kept < picture.pixels.nbytes / 2
