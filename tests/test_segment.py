import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FILES, photo, pixels_of, spawn, visible_files, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from test_setr import small_state, window_logits
from torch.nn import functional as F

import restore_cli
from restore_cli.api import Segmenter
from restore_cli.inference import segmenting, tiling
from restore_cli.inference.restoring import Options
from restore_cli.masks import classes as class_lists
from restore_cli.models.base import Framing, SegmentationNetwork
from restore_cli.weights import checkpoint
from restore_cli.weights.loading import Found

RED, GREEN, BLUE = np.eye(3, dtype=np.uint8) * 255
STREET = Path(__file__).parent.parent / "examples" / "street.png"


class ByColour(SegmentationNetwork):
    """Each channel is a class's logit."""

    classes = class_lists.named(["brick wall", "tree", "sky"])
    framing = Framing(short=48, long=200, window=32, stride=21)

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, image):
        return self.function(image.clone())


def segmenter(network=None, scales=(1,), flip=False):
    found = Found(network or ByColour(), Path(__file__))
    return Segmenter(
        "segment", found, torch.device("cpu"), "fp32", Options(scales=scales, flip=flip)
    )


@pytest.fixture
def by_colour(monkeypatch):
    monkeypatch.setattr("restore_cli.api.load", lambda *_, **__: segmenter())


def scene():
    pixels = np.full((96, 128, 3), RED)
    pixels[:24], pixels[24:, 96:] = BLUE, GREEN
    return pixels


def test_the_mask_and_its_legend(restore, by_colour):
    ran = restore("segment", write("a.bmp", scene()))
    with Image.open("a_segmented.png") as mask:
        assert mask.mode == "P"
        assert np.array_equal(mask, scene().argmax(2))
        sky = "#" + bytes(mask.getpalette()[6:9]).hex()
    legend = json.loads(Path("a_segmented.json").read_text())
    assert legend["classes"][1] == {"index": 2, "name": "sky", "colour": sky, "share": 0.25}
    assert (ran.out, "25.0%" in ran.err) == ("", True)
    Path("a_segmented.png").unlink()
    restore("segment", "a.bmp").refused(2, "a_segmented.json exists")


def test_only_cutout_and_overlay(restore, by_colour):
    write("a.png", scene())
    restore("segment", "a.png", "--only", "SKY, Brick_Wall", "-o", "m.png", "--overlay")
    assert np.array_equal(pixels_of("m.png"), 255 * (scene()[..., 1] == 0))
    tinted = (pixels_of("m_overlay.png") != scene()).any(2)
    assert tinted[90, 5] and not tinted[90, 120]
    restore("segment", "a.png", "--only", "tree", "--cutout", "-o", "c.webp")
    assert np.array_equal(pixels_of("c.webp")[..., 3], scene()[..., 1])
    assert not pixels_of("c.webp")[:24].any()
    ran = restore("segment", write("b.png", scene()[:20]), "--only", "tree")
    assert "no tree was found" in ran.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "skye"], "Did you mean 'sky'"),
        (["--cutout"], "--only"),
        (["-o", "m.jpg"], "A mask is a PNG"),
        (["--only", "sky", "--cutout", "--format", "jpg"], "transparency"),
        (["-o", "-", "--overlay"], "--overlay needs an output file"),
    ],
)
def test_wrong_requests(restore, by_colour, arguments, words):
    restore("segment", write("a.png"), *arguments).refused(2, words)
    assert visible_files() == ["a.png"]


def test_pictures_of_one_name_get_a_mask_each(restore, by_colour):
    write("in/a.jpg"), write("in/a.png"), write("in/b.jpg")
    restore("segment", "in")
    names = [f"{stem}.{kind}" for stem in ("a.jpg", "a", "b") for kind in ("json", "png")]
    assert visible_files("in_segmented") == names


def test_everyday_files_give_upright_masks_of_their_size(restore, by_colour):
    ran = restore("segment", FILES, "-o", "out/", "--json", "--overlay")
    done = [record for record in ran.records if record["status"] == "ok"]
    assert len(done) > 30
    for record in done:
        assert pixels_of(record["output"]).shape[::-1] == restore_cli.read(record["input"]).size
        assert sum(entry["share"] for entry in record["classes"]) == pytest.approx(1)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x / np.float32(255),
        lambda x: np.dstack([x, np.full(x.shape[:2], 255, np.uint8)]),
        lambda x: torch.from_numpy(x).permute(2, 0, 1),
        Image.fromarray,
    ],
)
def test_every_form_of_a_picture_gives_the_same(form):
    assert np.array_equal(segmenter()(form(photo())).labels, segmenter()(photo()).labels)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (700, 2)])
def test_any_size(shape):
    result = segmenter(scales=(0.5, 1), flip=True)(np.full((*shape, 3), GREEN))
    assert np.array_equal(result.labels, np.ones(shape))
    assert result.overlay().size == shape[::-1]


def test_windows_follow_the_published_rule():
    assert [part.start for part in tiling.strided(1300, 512, 341)] == [0, 341, 682, 788]
    assert tiling.strided(300, 512, 341) == [slice(0, 300)]


@pytest.mark.parametrize("mirrored", [False, True])
def test_logits_are_averaged_with_equal_weights(mirrored):
    def lopsided(x):
        return x.cumsum(3) - x.mean((2, 3), keepdim=True)

    image = torch.rand(1, 3, 48, 70)
    given = image.flip(3) if mirrored else image
    total, count = torch.zeros_like(image), torch.zeros_like(image)
    for top in (0, 16):
        for left in (0, 21, 38):
            part = np.s_[..., top : top + 32, left : left + 32]
            total[part] += lopsided(given[part])
            count[part] += 1
    logits = window_logits(ByColour(lopsided), image, mirrored)
    assert torch.allclose(logits.flip(3) if mirrored else logits, total / count, atol=1e-5)


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 30)] * 2), st.tuples(*[st.integers(1, 600)] * 2))
def test_picking_by_blocks_equals_enlarging_every_class(coarse, shape):
    scores = torch.randn(1, 9, *coarse, generator=torch.Generator().manual_seed(0))
    scores += torch.linspace(0, 4, 9)[:, None, None]
    enlarged = F.interpolate(scores, shape, mode="bilinear")[0]
    picked = torch.from_numpy(segmenting.pick_labels(scores, shape)).long()
    assert (enlarged.amax(0) - enlarged.gather(0, picked[None])).max() < 1e-4


def test_out_of_memory_takes_fewer_windows_at_once():
    failures = [MemoryError()]

    def frail(x):
        if failures:
            raise failures.pop()
        return x

    assert np.array_equal(segmenter(ByColour(frail))(scene()).labels, scene().argmax(2))


def test_setr_from_a_file_through_a_pipe(restore):
    torch.save({"state_dict": small_state()}, "w.pth")
    with open(write("a.png"), "rb") as source:
        out, _ = spawn("segment", "-", "--weights", "w.pth", stdin=source).communicate()
    Path("m.png").write_bytes(out)
    result = restore_cli.load("segment", weights="w.pth")("a.png")
    assert np.array_equal(pixels_of("m.png"), result.labels)
    assert [entry.name for entry in result.classes[:3]] == ["wall", "building", "sky"]
    restore("denoise", "a.png", "--weights", "w.pth").refused(2, "cannot denoise")


def test_no_encoder_and_no_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "empty")
    for model in ([], ["-m", "lite"]):
        _, err = (process := spawn("segment", write("a.png"), *model, text=True)).communicate()
        assert (process.returncode, len(err.splitlines())) == (1, 1)
        assert "huggingface.co/facebook/dinov2-small/resolve/ed25f3a3" in err


def annotated(folder="set", first=1, count=4):
    """Values from `first` up, with a strip of `first - 1` that is to be ignored."""
    for index in range(count):
        values = scene().argmax(2).astype(np.uint8) + first
        values[-8:] = (first - 1) % 256
        write(f"{folder}/images/{index}.png", scene())
        write(f"{folder}/labels/{index}.png", values)
    lines = [f"{first + i} {entry.name}" for i, entry in enumerate(ByColour.classes)]
    Path(folder, "classes.txt").write_text("\r\n".join(["0 ignore"] * first + lines), "utf-8-sig")
    return folder


@pytest.mark.parametrize("first", [0, 1])
def test_bench_scores_models_truth_and_our_own_masks(restore, by_colour, first):
    restore("segment", f"{annotated(first=first)}/images", "-o", "ours")
    shutil.copytree("ours", "bare", ignore=shutil.ignore_patterns("*.json"))
    others = [f"--restored={name}" for name in ("set/labels", "ours", "bare")]
    records = restore("bench", "segment", "set", "-m", "lite", *others, "--json").records
    assert [record["mean"] for record in records] == [{"miou": 100, "pixel_accuracy": 100}] * 4


def test_bench_counts_over_all_pixels(restore):
    annotated(count=1)
    write("guess/0.png", np.ones((96, 128), np.uint8))
    ran = restore("bench", "segment", "set", "--restored", "guess", "--json", "--min-miou", 50)
    share = 100 * 64 * 96 / (88 * 128)
    assert ran.records[0]["class_iou"] == {"brick wall": pytest.approx(share), "tree": 0, "sky": 0}
    assert (ran.records[0]["mean"]["miou"], ran.status) == (pytest.approx(share / 3), 1)


def test_ade20k_annotations_count_from_one(restore):
    state = small_state()
    state["decode_head.conv_seg.bias"][2] = 1000
    torch.save(state, "w.pth")
    write("ade/images/a.jpg")
    write("ade/annotations/a.png", np.tile(np.uint8([0, 3]), (64, 48)))
    record = restore("bench", "segment", "ade", "--weights", "w.pth", "--json").records[0]
    assert (record["mean"]["miou"], record["class_iou"]["sky"]) == (100, 100)
    restore("bench", "segment", annotated(), "--weights", "w.pth").refused(2, "'brick wall'")


@pytest.mark.parametrize(
    ("damage", "status", "words"),
    [
        (lambda: os.remove("set/labels/0.png"), 2, "No partner was found for set/images/0.png"),
        (lambda: write("set/labels/0.png", np.full((96, 128), 9, np.uint8)), 1, "the value 9"),
        (lambda: write("set/labels/0.png", scene()), 1, "holds colours"),
        (lambda: write("set/labels/0.png", np.ones((9, 9), np.uint8)), 1, "9x9"),
        (lambda: Path("set/classes.txt").write_text("1 a\n1 b"), 2, "twice"),
    ],
)
def test_bad_sets_are_named(restore, by_colour, damage, status, words):
    annotated()
    damage()
    restore("bench", "segment", "set", "-m", "lite", "-q").refused(status, words)


def test_lite_street_reads_a_street(restore, encoder):
    assert "Using lite instead" in restore("segment", STREET, "-o", "default.png").err
    restore("segment", STREET, "-m", "lite-street", "-o", "m.png")
    names = np.array([entry.name for entry in restore_cli.load("segment", "lite-street").classes])
    found = names[pixels_of("m.png")]
    assert (found[-20:, 50:-50] == "road").mean() > 0.95
    assert (found[:60, 150:300] == "sky").mean() > 0.95
    assert (found[80:180, :100] == "building").mean() > 0.95


def test_training_on_own_classes(restore, encoder):
    options = ["--data", annotated(), "--steps", 40, "--batch", 2, "--learning-rate", 0.01]
    assert (
        restore("train", "segment", *options, "--from", "lite", "-o", "m.safetensors").status == 0
    )
    assert Path("m.safetensors").stat().st_size < 4e6
    assert checkpoint.load(Path("m.safetensors")).about["validation_miou"] > 80
    result = restore_cli.load("segment", weights="m.safetensors")(scene())
    assert [entry["name"] for entry in result.found] == ["brick wall", "sky", "tree"]
    Path("set/classes.txt").unlink()
    restore("train", "segment", *options, "-o", "n.safetensors").refused(2, "classes.txt")
