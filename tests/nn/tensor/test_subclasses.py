"""A layer's input may be of another tensor subclass than its packed weight."""

import copy

import pytest
import torch
from torch import nn

import sparsekit as sk

from ...helpers import pruned_linear


class Tagged(torch.Tensor):
    pass


def convolution():
    layer = nn.Conv2d(8, 8, 3)
    layer.weight.data[torch.rand(layer.weight.shape) < 0.8] = 0
    return layer, torch.randn(2, 8, 5, 5)


def linear():
    return pruned_linear(32, 32, sparsity=0.8), torch.randn(4, 32)


@pytest.mark.parametrize("make", [sk.convert, sk.freeze])
@pytest.mark.parametrize("case", [linear, convolution])
def test_an_input_keeps_its_class(case, make):
    stock, x = case()
    y = make(copy.deepcopy(stock), backend="numba")(x.as_subclass(Tagged))
    assert type(y) is Tagged
    torch.testing.assert_close(y.as_subclass(torch.Tensor), stock(x))


@pytest.mark.parametrize("keep_pattern", [False, True])
@pytest.mark.parametrize("case", [linear, convolution])
def test_the_weight_gets_its_gradient(case, keep_pattern):
    stock, x = case()
    ours = sk.convert(copy.deepcopy(stock), backend="numba", keep_pattern=keep_pattern)
    for layer, given in (stock, x), (ours, x.as_subclass(Tagged)):
        layer(given).square().sum().backward()
    expected = stock.weight.grad * (stock.weight != 0 if keep_pattern else 1)
    torch.testing.assert_close(ours.weight.grad, expected)


def test_a_product_keeps_the_class_and_a_write_reaches_the_weight():
    stock, _ = linear()
    ours, ones = (
        sk.convert(copy.deepcopy(stock), backend="numba"),
        torch.ones(32).as_subclass(Tagged),
    )
    assert type(ours.weight @ ones) is type(ones @ ours.weight) is Tagged
    assert ours.weight.to(ones) is ours.weight
    with torch.no_grad():
        for layer in stock, ours:
            layer.weight.mul_(2 * ones)
            layer.weight[3] = ones
    assert torch.equal(ours.weight, stock.weight)
    torch.testing.assert_close(ours(torch.eye(32)), stock(torch.eye(32)))
