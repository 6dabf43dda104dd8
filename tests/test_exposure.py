"""Whatever a file's gain, curve or range, the model sees a normally exposed picture."""

from functools import cache

import cv2
import numpy as np
import pytest
import tifffile
from conftest import Scripted, decibels, photo, restorer_for
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from skimage import data
from test_segment import segmenter

import restore_cli
from restore_cli import Picture
from restore_cli.images.colour import from_linear, to_linear
from restore_cli.images.feed import Feed
from restore_cli.images.metadata import Metadata

TASKS = ["denoise", "deblur", "derain", "dehaze"]
CLEAN = data.coffee()[:384:4, :448:4] / 255


@cache
def lite(task, **options):
    return restore_cli.load(task, "lite", **options)


def damaged(task):
    rng = np.random.default_rng(0)
    if task == "dehaze":
        return 0.55 * CLEAN + 0.4 + rng.normal(0, 0.002, CLEAN.shape)
    streaks = cv2.blur(1.0 * (rng.random(CLEAN.shape[:2]) < 0.005), (1, 11))[..., None] * 4
    picture = {"deblur": cv2.blur(CLEAN, (5, 1)), "derain": CLEAN + streaks}.get(task, CLEAN)
    return (picture + rng.normal(0, 0.06 if task == "denoise" else 0.004, CLEAN.shape)).clip(0, 1)


class Form:
    """A way to store a picture whose values lie in 0-1."""

    def __init__(self, dtype, gain, offset=0, transfer="gamma", code_point=None):
        self.dtype, self.gain, self.offset, self.transfer = dtype, gain, offset, transfer
        self.metadata = Metadata(cicp=code_point and (1, code_point))

    def store(self, pixels):
        values = from_linear(to_linear(pixels, "gamma"), self.transfer) * self.gain + self.offset
        values = values if self.dtype[0] == "f" else values.round()
        return Picture(values.astype(self.dtype), self.metadata)

    def view(self, picture):
        signal = (picture.pixels.astype(float) - self.offset) / self.gain
        return from_linear(to_linear(signal, self.transfer), "gamma").clip(0, 1)


CERTAIN = {
    "8 bits in 16": Form("u2", 255),
    "12 bits in 16": Form("u2", 4095),
    "14 bits in 32": Form("i4", 16383),
    "floats to 255": Form("f4", 255),
    "floats to 65535": Form("f8", 65535),
    "signed": Form("i2", 65535, -32768),
    "declared linear": Form("u2", 16383, 0, "linear", 8),
    "PQ": Form("u2", 65535, 0, "pq", 16),
    "HLG": Form("u2", 65535, 0, "hlg", 18),
}
# Nothing tells these from haze.
INFERRED = {
    "dark linear": Form("u2", 4095, 0, "linear"),
    "linear floats": Form("f4", 6, 0, "linear"),
    "tiny floats": Form("f4", 1e-6),
    "offset": Form("u2", 3000, 40000),
    "below zero": Form("i2", 3000, -1000),
}
FORMS = CERTAIN | INFERRED


@pytest.mark.parametrize(
    ("task", "name"), [(t, n) for t in TASKS for n in (CERTAIN if t == "dehaze" else FORMS)]
)
def test_every_form_scores_within_a_decibel_of_the_plain_picture(task, name):
    form, pixels = FORMS[name], damaged(task)
    if name == "signed" and task == "dehaze":
        pixels = pixels * 1.3 - 0.35  # only values below zero show that the range is signed
    control = lite(task).restore(Picture(pixels))
    result = lite(task).restore(form.store(pixels))
    assert result.picture.pixels.dtype == form.dtype
    score = decibels(form.view(result.picture), CLEAN, 1)
    assert score > decibels(control.picture.pixels, CLEAN, 1) - 1
    assert result.change_db == pytest.approx(control.change_db, abs=3)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_is_segmented_alike(name):
    pixels = damaged("denoise")
    by_level = segmenter()
    by_level.engine.network.function = lambda x: (
        -(x.mean(1, True) - x.new([0.1, 0.5, 0.9]).view(3, 1, 1)).abs()
    )
    result = by_level(FORMS[name].store(pixels))
    assert (result.labels == by_level(pixels).labels).mean() > 0.8
    assert abs(result.overlay().pixels.mean() - by_level(pixels).overlay().pixels.mean()) < 10


def test_a_file_and_an_array_agree_and_the_note_is_true(restore):
    pixels = FORMS["12 bits in 16"].store(damaged("denoise")).pixels
    tifffile.imwrite("a.tif", pixels)
    assert "almost nothing" not in restore("denoise", "a.tif").err
    assert np.array_equal(tifffile.imread("a_denoised.tif"), lite("denoise")(pixels))
    assert lite("denoise")(pixels).max() <= 4095


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("form", [Form("u1", 255), Form("u2", 65535), Form("f4", 1)])
def test_ordinary_pictures_are_shown_as_stored(task, form):
    picture = form.store(damaged(task))
    assert Feed.of(picture).exposure == Feed.of(picture, adapt=False).exposure


def test_a_night_photo_with_lamps_is_ordinary_and_a_black_one_gains():
    clean = CLEAN * 20
    dark = (clean + np.random.default_rng(0).normal(0, 2, clean.shape)).round().clip(0).astype("u1")
    adapted, as_stored = lite("denoise"), lite("denoise", adapt=False)
    assert decibels(adapted(dark), clean) > decibels(as_stored(dark), clean) + 0.5
    dark[20:26, 20:26] = 250
    assert np.array_equal(adapted(dark), as_stored(dark))


@pytest.mark.parametrize("fill", [65535, 30000])
def test_hot_pixels_and_saturated_patches_do_not_set_the_exposure(fill):
    pixels = FORMS["12 bits in 16"].store(damaged("denoise")).pixels
    pixels[5::23, 7::19], pixels[:8, :8] = fill, fill
    assert Feed.of(Picture(pixels)).exposure.white == 4095
    assert lite("denoise")(pixels)[2:6, 2:6].min() > fill - 400


def test_a_hot_pixel_that_the_model_puts_out_is_gone():
    pixels = FORMS["12 bits in 16"].store(damaged("denoise") * 0.9).pixels
    pixels[40, 40] = 65535
    assert restorer_for(Scripted(lambda x: -0.75 * (x == 1)))(pixels)[40, 40].tolist() == [1024] * 3


@pytest.mark.parametrize("code_point", [None, 8])
def test_stars_stay(code_point):
    sky = np.zeros((120, 160, 3))
    sky[4::10, 4::10] = np.random.default_rng(0).uniform(450, 950, (12, 16, 1))
    stars = cv2.GaussianBlur(sky, (0, 0), 1) * 2 * np.pi
    ground = np.array([410, 450, 610])
    noisy = stars + ground + np.random.default_rng(1).normal(0, 150, sky.shape)
    picture = Picture(noisy.clip(0).astype("u2"), Metadata(cicp=code_point and (1, code_point)))
    result = lite("denoise")(picture).pixels - ground
    assert (result.mean(2) < stars.mean(2) / 2)[4::10, 4::10].mean() < 0.12
    assert result[9::10, 9::10].std() < 40


@pytest.mark.parametrize("name", ["12 bits in 16", "dark linear", "offset"])
def test_a_crop_is_exposed_as_the_whole_is(name):
    pixels = damaged("denoise")
    pixels[:40, :40] *= 0.2
    picture, model = FORMS[name].store(pixels), restorer_for(Scripted(lambda x: x * (1 - x)))
    part = model.restore(picture, crop=(4, 8, 24, 24)).picture
    assert np.array_equal(part.pixels, model(picture).pixels[8:32, 4:28])


@pytest.mark.parametrize("task", TASKS)
def test_grey_stored_as_rgb_stays_grey(task):
    grey = (damaged(task)[..., 1] * 255).astype(np.uint8)
    assert np.array_equal(lite(task)(np.dstack([grey] * 3)), np.dstack([lite(task)(grey)] * 3))


def hiding(pixels, hidden, kind, value):
    if kind == "transparent":
        alpha = np.where(hidden, 0, 255)
        return Picture(
            np.dstack([np.where(hidden[..., None], value, pixels * 255), alpha]).astype("u1")
        )
    fill = {"no data": 250 * value - 9999, "not finite": np.inf if value else np.nan}[kind]
    filled = np.where(hidden[..., None], fill, pixels * 4095).astype("f4")
    return Picture(filled, Metadata(nodata=fill if kind == "no data" else None))


@pytest.mark.parametrize("kind", ["transparent", "no data", "not finite"])
@pytest.mark.parametrize("task", [*TASKS, "segment"])
def test_hidden_pixels_neither_count_nor_change(task, kind):
    hidden = np.tri(96, 112, -30, bool)
    black, white = (hiding(damaged(task), hidden, kind, value) for value in (0, 255))
    if task == "segment":
        assert np.array_equal(segmenter()(black).labels, segmenter()(white).labels)
        return
    first, second = lite(task, tile=64).restore(black), lite(task, tile=64).restore(white)
    assert np.array_equal(first.picture.pixels[~hidden], second.picture.pixels[~hidden])
    assert np.array_equal(second.picture.pixels[hidden], white.pixels[hidden])
    assert first.change_db == second.change_db < 60


def test_a_restored_pixel_never_becomes_no_data():
    picture = Picture(photo().clip(1), Metadata(nodata=0))
    assert np.all(restorer_for(Scripted(lambda x: -x))(picture).pixels == 1)


@settings(max_examples=100)
@given(
    arrays.arrays(
        st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
        st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(1, 4)),
    )
)
@pytest.mark.filterwarnings("error")
def test_any_values_are_shown_within_range_and_come_back(pixels):
    shown = Feed.of(Picture(pixels)).shown()
    assert 0 <= shown.min() <= shown.max() <= 1
    assert np.array_equal(restorer_for(Scripted())(Picture(pixels)).pixels, pixels, equal_nan=True)
