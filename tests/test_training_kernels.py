import pytest
import torch
from conftest import TINY, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from restore_cli import models
from restore_cli.kernels import library, target
from restore_cli.kernels.layers.training import TrainedWinograd, for_training
from restore_cli.training.recipe import PRESETS


def assert_same_gradients(module, x):
    fast = for_training(module, *library.load(target.host()))
    leaves = [x.requires_grad_(), *module.parameters()]
    outputs = module(x), fast(x)
    pull = torch.randn_like(outputs[0])
    results = [(y, *torch.autograd.grad(y, leaves, pull, materialize_grads=True)) for y in outputs]
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 2e-3 * expected.norm() + 1e-5
    return fast


@settings(max_examples=25)
@given(st.integers(1, 4), *[st.integers(1, 21)] * 2, *[st.integers(8, 41)] * 2, st.booleans())
def test_winograd_has_torchs_gradients(maps, height, width, inputs, outputs, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)
    fast = assert_same_gradients(layer, torch.randn(maps, inputs, height, width))
    assert isinstance(fast, TrainedWinograd)


@pytest.mark.parametrize("name", ["denoise", *TINY])
def test_a_network_keeps_its_gradients(name):
    torch.manual_seed(0)
    network = tiny(name) if name in TINY else models.build(*PRESETS[name][:2])
    for parameter in network.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.05)
    assert_same_gradients(network, torch.rand(2, 3, 16, 24))
