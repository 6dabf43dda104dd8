"""Other projects' networks. Most of these tests need the `spandrel` extra."""

import pytest
import torch
from conftest import decibels, noisy, photo, pixels_of, tiny, write

import restore_cli
from restore_cli.engine import devices
from restore_cli.weights import foreign


@pytest.fixture
def architectures():
    torch.manual_seed(0)
    return pytest.importorskip("spandrel.architectures")


@pytest.fixture
def dncnn(architectures):
    from spandrel.architectures.DnCNN import DnCNN

    network = DnCNN(in_nc=3, out_nc=3, nc=16, nb=17, act_mode="R").eval()
    torch.save(network.state_dict(), "w.pth")
    return network


@pytest.mark.parametrize("tile", [0, 48])
def test_gives_the_networks_own_result(dncnn, restore, tile):
    pixels = noisy(photo(61, 93))
    arguments = "--weights", "w.pth", "--tile", tile, "--precision", "fp32", "-o", "b.png"
    assert restore("denoise", write("a.png", pixels), *arguments).status == 0
    expected = dncnn(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).detach().clamp(0, 1)
    assert decibels(pixels_of("b.png"), 255 * expected[0].permute(1, 2, 0).numpy()) > 52
    assert decibels(pixels_of("b.png"), pixels) < 45


def test_a_wrapped_file_and_a_tiny_picture(architectures):
    from spandrel.architectures.SCUNet import SCUNet

    state = SCUNet(config=[1] * 7).state_dict()
    torch.save({"params": {f"generator.{key}": t for key, t in state.items()}}, "w.pth")
    assert restore_cli.load("denoise", weights="w.pth")(photo(5, 9)).shape == (5, 9, 3)


def test_only_the_precisions_that_it_supports_are_tried(dncnn, monkeypatch):
    monkeypatch.setattr(devices, "native_precisions", lambda _: ["fp16", "bf16"])
    assert restore_cli.load("denoise", weights="w.pth", device="cpu").precision == "bf16"


def test_our_own_networks_keep_their_kernels(architectures):
    torch.save(tiny("restormer").state_dict(), "w.pth")
    assert restore_cli.load("denoise", weights="w.pth", device="cpu").engine.backend == "kernels"


def test_one_that_enlarges_is_refused(architectures, restore):
    from spandrel.architectures.Compact import Compact

    torch.save(Compact(num_feat=8, num_conv=2, upscale=2).state_dict(), "w.pth")
    restore("denoise", write("a.png"), "--weights", "w.pth").refused(1, "enlarges pictures 2 times")


def test_it_cannot_be_fine_tuned(dncnn, restore):
    for index in range(4):
        write(f"clean/{index}.png")
    arguments = "--data", "clean", "--from", "w.pth", "-o", "m.safetensors"
    restore("train", "denoise", *arguments).refused(2, "spandrel")


def test_without_spandrel_one_line_says_what_to_install(restore, monkeypatch):
    monkeypatch.setattr(foreign, "is_installed", lambda: False)
    torch.save({"intro.weight": torch.ones(1)}, "w.pth")
    for choice in (("-m", "scunet"), ("--weights", "w.pth")):
        restore("denoise", write("a.png"), *choice).refused(1, "pip install spandrel")
