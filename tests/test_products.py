"""Inference takes other routes than training, and they must give the same numbers."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from restore_cli.models import products

pytestmark = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)]
)


def randoms(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_same(fast, plain, tensors, tolerance):
    with torch.inference_mode():
        result = fast(*tensors)
    expected = plain(*(x.double() for x in tensors))
    assert result.dtype == tensors[0].dtype
    torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)


def test_linear_on_strided_tensors(dtype, tolerance):
    x, weight, bias = randoms(dtype, (2, 9, 5), (9, 7), (7,))
    assert_same(products.linear, F.linear, (x.mT, weight.T, bias), tolerance)


def test_linear_with_gelu(dtype, tolerance):
    tensors = randoms(dtype, (5, 9), (7, 9))
    fused = partial(products.linear, gelu=True)
    assert_same(fused, lambda x, weight: F.gelu(x @ weight.T), tensors, tolerance)


@pytest.mark.parametrize("lead", [(1,), (1, 1), (1, 3), (2, 3)])
def test_gram(lead, dtype, tolerance):
    tensors = randoms(dtype, (*lead, 40, 6), (*lead, 40, 1))
    assert_same(products.gram, lambda a, b: a.mT @ b, tensors, tolerance)


@pytest.mark.parametrize("queries", [1, 33])
def test_long_attention(queries, dtype, tolerance):
    tensors = randoms(dtype, (2, 3, queries, 64), (2, 3, 50, 64), (2, 3, 50, 64))
    assert_same(products.long_attention, F.scaled_dot_product_attention, tensors, tolerance)


def test_short_attention_with_an_asymmetric_bias(dtype, tolerance):
    def plain(qkv, bias):
        return F.scaled_dot_product_attention(*qkv, bias)

    tensors = randoms(dtype, (3, 5, 2, 64, 32), (1, 2, 64, 64))
    assert_same(products.short_attention, plain, tensors, tolerance)
