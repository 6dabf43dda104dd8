import json
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import TINY, tiny

from restore_cli import CheckpointError
from restore_cli.masks import classes as class_lists
from restore_cli.weights import catalog, checkpoint

WRAPPINGS = {
    "bare": lambda state: state,
    "params": lambda state: {"params": state},
    "ema": lambda state: {"params": {k: v * 0 for k, v in state.items()}, "params_ema": state},
    "training": lambda state: {
        "epoch": 3,
        "state_dict": {f"module.{k}": v for k, v in state.items()},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
    },
    "mmagic": lambda state: {
        "state_dict": {"step_counter": torch.ones(1)}
        | {f"generator.{k}": v for k, v in state.items()}
    },
}


def same_function(a, b):
    x = torch.rand(1, a.in_channels, 16, 16)
    return torch.equal(a(x), b(x))


@pytest.mark.parametrize("arch", TINY)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_resized_networks_are_recognised_in_any_wrapper(arch, wrapping):
    network = tiny(arch)
    torch.save(WRAPPINGS[wrapping](network.state_dict()), "w.pth")
    loaded = checkpoint.load(Path("w.pth"))
    assert loaded.arch == arch
    assert same_function(network, loaded.network)


def test_plain_safetensors_with_another_expansion():
    network = tiny("restormer", expansion=2.2, norm_bias=False)
    safetensors.torch.save_file(network.state_dict(), "w.safetensors")
    assert same_function(network, checkpoint.load(Path("w.safetensors")).network)


def test_a_stored_file_of_format_1_still_opens():
    """`stored/` holds a file as it was released. It is never regenerated."""
    folder = Path(__file__).parent / "stored"
    for path in folder.glob("*.safetensors"):
        expected = torch.tensor(json.loads(path.with_suffix(".json").read_text()))
        x = torch.linspace(0, 1, 3 * 8 * 8).view(1, 3, 8, 8)
        network = checkpoint.load(path).network
        if network.encoder_name:
            network.attach_encoder(lambda image: image[:, :, ::16, ::16])
        assert torch.allclose(network(x).flatten()[::16], expected, atol=1e-4)
    assert len(list(folder.glob("*.safetensors"))) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_loaded_file_is_not_left_mapped(save):
    save(tiny("restormer").state_dict(), path := Path("w.bin").resolve())
    for mapped in (False, True):
        loaded = checkpoint.load(path, mapped=mapped)
        assert (str(path) in Path("/proc/self/maps").read_text()) == mapped, loaded.arch


def test_pascal_contexts_names_in_vocs_order_are_put_right():
    ours = class_lists.published("pascal-context")
    first = ["background", "aeroplane", "bicycle", "bird"]
    names = first + [entry.name for entry in ours if entry.name not in first]
    assert class_lists.renamed(ours, names) == ours
    assert class_lists.renamed(ours, names[::-1])[0].name == names[-1]
    entries = [entry for entry in catalog.entries() if "pascal-context" in entry.name]
    assert [entry.config["classes"] for entry in entries] == [60] * 3


def test_a_newer_format_is_refused():
    safetensors.torch.save_file(
        {"a": torch.ones(1)}, "w.safetensors", {"restore": '{"format": 99}'}
    )
    with pytest.raises(CheckpointError, match="newer version"):
        checkpoint.load(Path("w.safetensors"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_does_not_run():
    torch.save({"params": tiny("restormer").state_dict(), "meta": MakesAFolder()}, "w.pth")
    with pytest.raises(CheckpointError, match="could run code"):
        checkpoint.load(Path("w.pth"))
    assert not Path("ran").exists()


def without(key):
    return {k: v for k, v in tiny("restormer").state_dict().items() if k != key}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: {"intro.weight": torch.ones(1)}, "seems to be NAFNet"),
        (lambda: {"trunk.0.weight": torch.ones(1)}, "parts named trunk"),
        (lambda: [1, 2], "no state dict"),
        (lambda: without("latent.0.norm2.body.weight"), "missing, such as latent.0.norm2"),
        (lambda: without("output.weight"), "incomplete"),
        (lambda: without("") | {"extra": torch.ones(1)}, "unexpected, such as extra"),
    ],
)
def test_other_files_are_described(content, words):
    torch.save(content(), "w.pth")
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(Path("w.pth"))


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (b"<html>", "web page"), (b"PK\3\4cut", "Cannot read")]
)
def test_damaged_files_are_described(content, words):
    Path("w.pth").write_bytes(content)
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(Path("w.pth"))
