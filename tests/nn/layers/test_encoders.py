"""A converted `nn.TransformerEncoder` gives what a stock one does, at padding too."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sparsekit as sk

from ...helpers import pruned_like

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensor", "ignore:enable_nested_tensor")

X = torch.linspace(-1, 1, 2 * 5 * 32).sin().view(2, 5, 32)
AT_THE_END = torch.arange(5) >= torch.tensor([[4], [2]])
CALLS = {
    "padded": {"src_key_padding_mask": AT_THE_END},
    "by floats": {"src_key_padding_mask": torch.zeros(2, 5).masked_fill(AT_THE_END, -torch.inf)},
    "padded first": {"src_key_padding_mask": AT_THE_END.flip(1)},
    "masked too": {"src_key_padding_mask": AT_THE_END, "mask": torch.ones(5, 5).triu(1) > 0},
    "not padded": {},
}


def encoder(depth=2, **settings):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    layer.linear1.weight.data = pruned_like(layer.linear1.weight, 0.8)
    norm = nn.LayerNorm(32)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer, depth, norm, **settings).eval()


@pytest.mark.parametrize("settings", [{}, {"depth": 1}, {"enable_nested_tensor": False}], ids=str)
@pytest.mark.parametrize("change", [sk.convert, sk.freeze])
@pytest.mark.slow
def test_the_outputs_are_stock_s_whether_or_not_it_would_nest(change, settings):
    stock = encoder(**settings)
    ours = change(change(copy.deepcopy(stock), backend="numba"))
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        for is_training, has_grad in [(False, False), (False, True), (True, False)]:
            for name, call in CALLS.items():
                with torch.set_grad_enabled(has_grad):
                    found, expected = (m.train(is_training)(X, **call) for m in (model, stock))
                torch.testing.assert_close(found, expected, msg=f"{name} {is_training} {has_grad}")


def test_a_layer_that_is_called_by_itself_keeps_its_values():
    stock = encoder()
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    with torch.no_grad():
        found, expected = (each.layers[-1](X, **CALLS["padded"]) for each in (ours, stock))
    torch.testing.assert_close(found, expected)


def test_an_encoder_that_is_cut_short_keeps_its_zeros():
    stock = encoder(3)
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    ours.layers, stock.layers = ours.layers[:2], stock.layers[:2]
    with torch.no_grad():
        torch.testing.assert_close(ours(X, **CALLS["padded"]), stock(X, **CALLS["padded"]))
