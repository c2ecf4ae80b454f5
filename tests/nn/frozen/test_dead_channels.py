"""Tiny columns in a frozen convolution, whose inputs come from a batch norm."""

import copy

import pytest
import torch
from torch import nn

import sparsekit as sk

from .test_folding import X, assert_same, norm

OPTIONS = {"quantize": "int8", "backend": "numba_int8_dense"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other, self.pool = norm(), norm(), nn.MaxPool2d(2)
        self.layer = nn.Conv2d(16, 32, 3)
        self.layer.weight.data[:, 5] *= 1e-4

    def forward(self, x):
        return self.layer(self.pool(torch.relu(self.norm(x) + self.other(x))))


def test_a_dead_channel_does_not_keep_its_layer_in_floats():
    stock = Block().eval()
    with pytest.warns(sk.SparsekitWarning, match="erase"):
        converted = sk.convert(copy.deepcopy(stock), **OPTIONS)
    for model in (converted, copy.deepcopy(stock)):
        assert not sk.freeze(model, **OPTIONS).layer.weight[:, 5].any()
        assert_same(model, stock, share=0.02)


class FromTheInput(Block):
    def forward(self, x):
        return self.layer(self.norm(x) + x)


def large_beside_a_silent_one(model):
    model.norm.bias.data[0], model.norm.weight.data[5] = -3000, 200


def merged_adapter(model):
    weight = model.layer.weight.data
    steps = weight.abs().amax((1, 2, 3), keepdim=True) / 127
    weight.copy_(((weight / steps).round() + 0.05 * torch.randn_like(weight)) * steps)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Block, lambda m: m.other.weight.data[5].fill_(1e4)),
        (Block, lambda m: m.norm.bias.data[5].fill_(1e4)),
        (Block, lambda m: m.norm.reset_running_stats()),
        (Block, lambda m: setattr(m, "alias", m.layer)),
        (Block, large_beside_a_silent_one),
        (Block, merged_adapter),
        (FromTheInput, lambda _: None),
    ],
)
def test_it_stays_in_floats_if_the_input_may_be_huge_or_a_change_would_be_lost(kind, change):
    stock = kind().eval()
    change(stock)
    with pytest.warns(sk.SparsekitWarning, match="erase"):
        ours = sk.freeze(copy.deepcopy(stock), **OPTIONS)
    assert torch.equal(ours.layer.weight, stock.layer.weight)
    assert torch.equal(ours(X), stock(X))
