"""Masks for editing: their numbers, their edges, and restoring by class."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import pixels_of, visible_files, write
from PIL import Image
from test_segment import BLUE, GREEN, RED, ByColour, annotated, scene, segmenter

import restore_cli
from restore_cli import Picture
from restore_cli.images.feed import Feed
from restore_cli.masks import classes as class_lists
from restore_cli.masks import edges


class Numbered(ByColour):
    classes = class_lists.named(["unknown", "person", "sky"])
    numbering, refined = "ade20k", True

    def forward(self, image):
        return 10 * image


@pytest.fixture
def numbered(monkeypatch):
    load = restore_cli.api.load
    monkeypatch.setattr(
        "restore_cli.api.load",
        lambda task, *rest, **options: (
            segmenter(Numbered()) if task == "segment" else load(task, *rest, **options)
        ),
    )


def noisy():
    pixels = scene() * 0.6 + 50 + np.random.default_rng(0).normal(0, 12, (96, 128, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def test_a_mask_has_the_published_numbers_and_colours(restore, numbered):
    restore("segment", write("a.png", scene()))
    with Image.open("a_segmented.png") as mask:
        assert np.array_equal(mask, np.array([255, 12, 2])[scene().argmax(2)])
        palette = np.reshape(mask.getpalette(), (256, 3))
    assert palette[[2, 12, 255]].tolist() == [[6, 230, 230], [150, 5, 61], [0, 0, 0]]
    legend = json.loads(Path("a_segmented.json").read_text())["classes"]
    assert {c["index"]: c["name"] for c in legend} == {255: "unknown", 2: "sky", 12: "person"}
    restore("segment", "a.png", "--only", "lamp", "-o", "b.png").refused(2, "no class 'lamp'")


def test_edges_are_those_of_the_full_size_picture():
    pixels = np.full((600, 800, 3), RED)
    cv2.circle(pixels, (400, 300), 200, BLUE.tolist(), -1)
    truth = pixels[..., 2] > 0
    assert (segmenter()(pixels).mask("sky") != truth).sum() > 500
    assert (segmenter(Numbered())(pixels).mask("sky") != truth).sum() < 50


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (700, 2)])
def test_any_size_and_grey(shape):
    result = segmenter(Numbered(), flip=True)(np.full((*shape, 3), GREEN))
    assert (result.matte("person") == 255).all()
    assert segmenter(Numbered())(np.zeros(shape, np.uint16)).cutout("sky").size == shape[::-1]


def test_a_matte_finds_strands_and_their_opacity():
    truth = np.zeros((400, 400), np.float32)
    truth[200:], truth[195:200, 100], truth[195:200, 300] = 1, 1, 0.5
    pixels = truth[..., None] * (60, 40, 20) + (1 - truth[..., None]) * (150, 200, 250)
    matte = edges.matte(np.indices((400, 400))[0] >= 200, Feed.of(Picture(pixels.astype(np.uint8))))
    assert abs(matte / 255 - truth).max() < 0.1


def test_a_cut_out_keeps_the_transparency_that_was_there():
    picture = Picture(np.full((1, 3, 4), 40000, np.uint16))
    cut = picture.cut_out(np.uint8([[0, 51, 255]])).pixels[0]
    assert cut.tolist() == [[0] * 4, [40000] * 3 + [8000], [40000] * 4]


def test_only_and_except_share_out_the_result(restore, numbered):
    before = pixels_of(write("a.png", noisy())).astype(int)
    for name, options in (("all", []), ("sky", ["--only", "SKY"]), ("rest", ["--except", "sky"])):
        restore("denoise", "a.png", "-o", f"{name}.png", *options)
    whole, sky, rest = (pixels_of(f"{name}.png") - before for name in ("all", "sky", "rest"))
    assert whole[:16].any() and np.array_equal(sky[:16], whole[:16])
    assert not sky[32:].any() and not rest[:16].any()
    assert abs(sky + rest - whole).max() <= 1
    assert 0 < abs(sky[24]).sum() < abs(whole[24]).sum() / 2
    assert "nothing in it" in restore("denoise", write("b.png", noisy()[40:]), "--only", "sky").err


def test_a_part_holds_for_its_own_steps_and_in_a_crop():
    denoise, dehaze = restore_cli.load("denoise"), restore_cli.load("dehaze")
    finder, picture = segmenter(Numbered()), Picture(noisy())
    limited = denoise.then(dehaze).only("sky", finder)
    part = limited.restore(picture, crop=(8, 10, 60, 50)).picture.pixels
    assert np.array_equal(part[22:], picture.pixels[32:60, 8:68])
    assert (part[:6] != picture.pixels[10:16, 8:68]).any()
    mixed = denoise.only("sky", finder).then(denoise.excepting(["sky"], finder))(picture.pixels)
    assert abs(mixed[50:].astype(int) - denoise(picture.pixels)[50:]).mean() < 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--only", "skye"], "Did you mean 'sky'"),
        (["--except", ""], "Name the classes"),
        (["--segmenter", "setr"], "Name the classes"),
        (["--only", "sky", "--except", "person"], "not both"),
    ],
)
def test_wrong_requests(restore, numbered, options, words):
    restore("denoise", write("a.png"), *options).refused(2, words)
    assert visible_files() == ["a.png"]


def test_partial_labels_teach_what_no_label_says_outright(restore, encoder):
    annotated()
    for index in range(4):
        write(f"set/labels/{index}.png", np.uint8([9, 20, 3])[scene().argmax(2)])
    lines = "3 sky\n13 person\n9 unknown\n14 earth\n20 person or earth"
    Path("set/classes.txt").write_text(lines)
    options = ["--data", "set", "--steps", 60, "--batch", 2, "--learning-rate", 0.01]
    assert restore("train", "segment", *options, "--single-view", "-o", "m.safetensors").status == 0
    labels = restore_cli.load("segment", weights="m.safetensors", scales=(0.25,))(scene()).labels
    labels[labels == 13] = 12
    assert (labels == np.array([255, 12, 2])[scene().argmax(2)]).mean() > 0.95


def test_lite_knows_a_portrait_and_a_pet(encoder):
    examples, segment = Path(__file__).parents[1] / "examples", restore_cli.load("segment", "lite")
    assert (segment(examples / "blurry.png").labels[90:160, 200:250] == 12).all()
    assert (segment(examples / "noisy.png").labels[50:250, 100:350] == 126).mean() > 0.95
