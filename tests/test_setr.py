import argparse
import contextlib
import os
import pickle
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import reference
import torch

from restore_cli.engine import Engine
from restore_cli.errors import CheckpointError
from restore_cli.inference.loop import Progress
from restore_cli.inference.segmenting import SlidingWindow, plan_windows
from restore_cli.system import workers
from restore_cli.weights import catalog, checkpoint, pickles

SLOW = pytest.mark.slow
DECODERS = ("naive", "pup", "mla")
SEEDS = {"": 2, "slide_": 3, "small_": 4}
CASES = [
    *((f"setr-{name}", "small_") for name in DECODERS),
    *(pytest.param(f"setr-{n}", case, marks=SLOW) for n in DECODERS for case in ("", "slide_")),
    *((f"setr-{name}-fudan", "") for name in DECODERS),
    *(pytest.param(f"setr-{name}-fudan", "slide_", marks=SLOW) for name in DECODERS),
]


@pytest.fixture(scope="module")
def drawn():
    """The variants of a layout share their encoder, which takes seconds to draw."""
    return {}


def load(state, monkeypatch, *settings):
    torch.save({}, "w.pth")
    monkeypatch.setattr(pickles, "load", lambda _: {"meta": {}, "state_dict": state})
    return checkpoint.load(Path("w.pth"), *settings)


@torch.inference_mode()
def window_logits(network, image, mirrored=False):
    engine = Engine(network, torch.device("cpu"), "fp32", str)
    plan = plan_windows(engine, network.framing, image.shape[2:])
    windows = SlidingWindow(engine, plan, image, mirrored, torch.float32)
    return windows.logits(Progress([plan], None))


@pytest.mark.parametrize(("variant", "case"), CASES)
def test_matches_the_original_code(variant, case, drawn, monkeypatch):
    known = drawn.pop("fudan" in variant, {})
    drawn.clear()
    drawn["fudan" in variant] = known
    network = load(reference.state_dict(variant, known), monkeypatch).network
    stored = np.load(reference.FOLDER / f"{variant}.npz")
    pixels = reference.blocky_picture(*stored[f"{case}input_shape"][:2], SEEDS[case])
    assert zlib.crc32(pixels.tobytes()) == stored[f"{case}input_crc32"]
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    logits = window_logits(network, image)[0].permute(1, 2, 0).numpy()
    picked = logits[np.ix_(stored[f"{case}rows"], stored[f"{case}cols"])]
    assert np.abs(picked - stored[f"{case}output"]).max() < 1e-4
    if not case:
        assert (logits[::4, ::4].argmax(2) == stored["labels"]).mean() >= 0.999


def layout(variant):
    for line in (reference.FOLDER / f"{variant}.keys.tsv").read_text().splitlines():
        key, shape, *_ = line.split("\t")
        yield key, [int(n) for n in shape.split(",") if n]


@pytest.mark.parametrize(
    ("name", "variant", "classes", "window", "stride"),
    [
        ("setr", "setr-naive", 150, 512, 341),
        ("setr-pup", "setr-pup", 150, 512, 341),
        ("setr-mla", "setr-mla", 150, 512, 341),
        ("setr-cityscapes", "setr-pup-cityscapes", 19, 768, 512),
        ("setr-pascal-context", "setr-mla-fudan", 60, 480, 320),
        ("setr-pascal-context-pup", "setr-pup-fudan", 60, 480, 320),
        ("setr-pascal-context-naive", "setr-naive-fudan", 60, 480, 320),
    ],
)
def test_the_catalogue_fits_the_published_keys(monkeypatch, name, variant, classes, window, stride):
    state = {key: torch.empty(shape, device="meta") for key, shape in layout(variant)}
    entry = catalog.find("segment", name)
    network = load(state, monkeypatch, entry.arch, entry.config).network
    assert (len(network.classes), *network.framing[2:4]) == (classes, window, stride)


def test_the_published_resize_rules(monkeypatch):
    def framing(variant):
        state = {key: torch.empty(shape, device="meta") for key, shape in layout(variant)}
        return load(state, monkeypatch).network.framing

    assert framing("setr-pup-cityscapes").fit(1024, 2048) == (1025, 2049)
    assert framing("setr-naive").fit(300, 400) == (512, 683)
    assert framing("setr-naive").fit(4000, 500) == (2048, 256)
    assert framing("setr-mla-fudan").fit(375, 500) == (520, 693)


def small_state(classes=150):
    """mmsegmentation's Naive layout with four layers, 64 wide."""
    torch.manual_seed(0)
    sizes = {1024: 64, 3072: 192, 4096: 256, 150: classes}
    return {
        key: torch.randn([sizes.get(n, n) for n in shape]).mul(0.1).add("running_var" in key)
        for key, shape in layout("setr-naive")
        if not re.search(r"layers\.([4-9]|\d\d)\.", key)
    }


def test_a_sliding_window_gives_the_mean_of_setrs_logits(monkeypatch):
    network = load(small_state(5), monkeypatch).network.eval()
    image = torch.rand(1, 3, 512, 900)
    total, count = torch.zeros(1, 5, 512, 900), torch.zeros(900)
    with torch.no_grad():
        for left in (0, 341, 388):
            total[..., left : left + 512] += network(image[..., left : left + 512])
            count[left : left + 512] += 1
    assert torch.allclose(window_logits(network, image), total / count, atol=1e-4)
    assert total.std((2, 3)).min() > 1e-2


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


def torch_opens_its_old_format():
    torch.save({}, "old.pth", _use_new_zipfile_serialization=False)
    with contextlib.suppress(pickle.UnpicklingError):
        return torch.load("old.pth", weights_only=True) == {}
    return False


@pytest.mark.parametrize("as_zip", [True, False])
def test_objects_in_meta_are_neither_run_nor_in_the_way(as_zip):
    meta = {"score": np.float64(1), "arguments": argparse.Namespace(a=1), "trap": RunsCode()}
    content = {"meta": meta | {"CLASSES": ("cat", "dog", "rug")}, "state_dict": small_state(3)}
    torch.save(content, "w.pth", _use_new_zipfile_serialization=as_zip)
    if as_zip or torch_opens_its_old_format():
        network = checkpoint.load(Path("w.pth")).network
        assert [entry.name for entry in network.classes] == ["cat", "dog", "rug"]
    else:
        with pytest.raises(CheckpointError, match=r"format from before 1\.6"):
            checkpoint.load(Path("w.pth"))
    assert not os.path.exists("ran")


def test_pieces_of_a_sequence_give_what_the_whole_does(monkeypatch):
    network = load(small_state(), monkeypatch).network.eval()
    image = torch.rand(1, 3, 600, 700)
    with torch.inference_mode():
        (pieces,) = workers.run(network, [image])
    assert torch.allclose(pieces, network(image), atol=1e-4)
