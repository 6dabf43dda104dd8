import numpy as np
import pytest
import reference
import torch
from conftest import TINY, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import restore_cli
from restore_cli import models
from restore_cli.engine import precision
from restore_cli.engine.backends import Kernels
from restore_cli.models.layers.deformable import deformable_depthwise
from restore_cli.system import workers
from restore_cli.weights import catalog, checkpoint

TOLERANCES = {
    "restormer-withbias": 1e-4,
    "restormer-biasfree": 1e-4,
    "restormer-gray": 5e-5,
    "restormer-dualpixel": 1e-4,
    "uformer-b": 1e-5,
    "uformer-t": 1e-5,
    "taylorformer-b": 5e-5,
    "taylorformer-l": 3e-4,
}
CATALOGUED = {
    "restormer-withbias": ["deblur/restormer", "deblur/restormer-defocus", "derain/restormer"],
    "restormer-biasfree": ["denoise/restormer", "denoise/restormer-gaussian-50"],
    "restormer-gray": ["denoise/restormer-gray"],
    "restormer-dualpixel": ["deblur/restormer-dual-pixel"],
    "uformer-b": ["deblur/uformer"],
    "taylorformer-b": ["dehaze/taylorformer-b"],
    "taylorformer-l": ["dehaze/taylorformer"],
}


def infer(network, x):
    with torch.inference_mode():
        return workers.run(network, [x])[0]


def with_kernels(network):
    return Kernels([]).ready(network.eval().requires_grad_(False), "fp32")


@pytest.mark.parametrize("variant", TOLERANCES)
def test_matches_the_original_code(variant, tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"params": reference.state_dict(variant)}, path)
    loaded = checkpoint.load(path)
    for name in CATALOGUED.get(variant, ()):
        entry = catalog.find(*name.split("/"))
        assert entry.arch == loaded.arch
        assert all(loaded.config.get(key, value) == value for key, value in entry.config.items())
    path.unlink()
    stored = np.load(reference.FOLDER / f"{variant}.npz")

    networks = loaded.network, with_kernels(loaded.network)

    def run(pixels):
        """(H, W, C, back ends)"""
        x = torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None] / 255
        return torch.cat([infer(network, x) for network in networks]).permute(2, 3, 1, 0).numpy()

    results = {"": run(stored["input"])}
    if loaded.arch == "uformer":
        square = np.zeros((128, 128, 3), np.uint8)
        square[26:101, 13:114] = stored["input"][:75, :101]
        results["padded_"] = run(square)[26:101, 13:114]
        results["large_"] = run(reference.blocky_picture(256, 256, 1))
    else:
        results["padded_"] = run(stored["input"][:37, :51])
    for case, result in results.items():
        sampled = result[np.ix_(stored[f"{case}rows"], stored[f"{case}cols"])]
        assert np.abs(sampled - stored[f"{case}output"][..., None]).max() <= TOLERANCES[variant], (
            case
        )


@pytest.mark.parametrize("arch", TINY)
def test_kernels_and_batches_equal_the_training_path(arch):
    network = tiny(arch)
    x = torch.rand(2, 3, 75, 150)
    whole = torch.cat([network(image[None]).detach() for image in x])
    assert (infer(with_kernels(network), x) - whole).abs().max() < 2e-5


@pytest.mark.parametrize("arch", TINY)
def test_every_parameter_gets_a_gradient(arch):
    network = tiny(arch)
    network(torch.rand(2, 3, 24, 24)).square().mean().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize("arch", TINY)
@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_runs_in_sixteen_bits(arch, name, tmp_path):
    torch.save(tiny(arch).state_dict(), path := tmp_path / "w.pth")
    x = precision.probes(3)[1:2, :, :24, :24]
    exact, rough = (
        restore_cli.load("denoise", weights=path, precision=p)(x) for p in ("fp32", name)
    )
    assert 35 < precision.agreement(exact, rough) < 120


@pytest.mark.parametrize("arch", TINY)
def test_black_stays_finite_in_fp16(arch):
    assert infer(tiny(arch).half(), torch.zeros(1, 3, 24, 24)).isfinite().all()


def test_uformer_treats_rows_and_columns_alike():
    """Rectangles have no reference; transposing picture and weights must transpose the result."""
    network, mirrored = tiny("uformer"), tiny("uformer")
    swap = torch.arange(64).view(8, 8).T.flatten()
    state = network.state_dict()
    for key, value in state.items():
        if "bias_table" in key:
            state[key] = value.normal_().view(15, 15, -1).transpose(0, 1).flatten(0, 1)
        elif "modulator" in key:
            state[key] = value[swap]
        elif value.ndim == 4:
            state[key] = value.mT
    mirrored.load_state_dict(state)
    x = torch.rand(1, 3, 128, 384)
    assert (infer(network, x) - infer(mirrored, x.mT).mT).abs().max() < 1e-5


@settings(max_examples=25)
@given(height=st.integers(1, 12), width=st.integers(1, 12), seed=st.integers(0, 99))
def test_deformable_convolution_samples_bilinearly(height, width, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(2, 5, height, width), torch.randn(5, 1, 3, 3)
    offsets = torch.randn(2, 18, height, width) * 3
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    expected = torch.zeros_like(x)
    for tap in range(9):
        y = rows + tap // 3 - 1 + offsets[:, 2 * tap].clamp(-3, 3)
        across = columns + tap % 3 - 1 + offsets[:, 2 * tap + 1].clamp(-3, 3)
        grid = torch.stack([(2 * across + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        expected += F.grid_sample(x, grid, align_corners=False) * weight.view(5, 9, 1, 1)[:, tap]
    assert (deformable_depthwise(x, offsets, weight, 3) - expected).abs().max() < 1e-4


def test_every_catalogue_entry_builds():
    for entry in catalog.entries():
        if entry.builtin:
            assert entry.path.stat().st_size <= 8e6
            assert checkpoint.load(entry.path, entry.arch).about["recipe"]["task"] == entry.task
        elif entry.arch != "spandrel":
            with torch.device("meta"):
                assert models.build(entry.arch, entry.config).in_channels in (1, 3, 6)
