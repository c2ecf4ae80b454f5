"""Which layers conversion leaves alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import sparsekit as sk

from ...helpers import converted_names, mlp, reasons


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, weight):
        return weight * self.scale


def wrapped(layer):
    layer.forward = lambda x: nn.Linear.forward(layer, x) + 1
    return layer


def with_weight(weight):
    def change(layer):
        layer.weight = nn.Parameter(weight(layer.weight.detach()), requires_grad=False)
        return layer

    return change


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda layer: Doubling(4, 4), "Doubling has a forward"),
        (wrapped, "wrapped"),
        (lambda layer: nn.LazyLinear(4), "not initialised"),
        (lambda layer: layer.to("meta"), "meta device"),
        (nn.utils.weight_norm, "more than a pruning mask"),
        (nn.utils.spectral_norm, "more than a pruning mask"),
        (parametrizations.weight_norm, "more than a pruning mask"),
        (lambda m: parametrize.register_parametrization(m, "weight", Scaled()), "more than a"),
        (lambda m: parametrize.register_parametrization(m, "weight", nn.Dropout()), "more than a"),
        (with_weight(lambda weight: weight.to(torch.int8)), "int8"),
        (with_weight(torch.Tensor.to_sparse), "sparse_coo"),
    ],
)
@pytest.mark.slow
def test_a_layer_that_is_not_safe_stays_the_same_object_with_a_reason(make, why):
    model = mlp()
    model[2] = odd = make(model[2])
    kind = type(odd)
    assert converted_names(sk.convert(model)) == ["0", "4"]
    assert (model[2], type(odd)) == (odd, kind)
    assert why in reasons(model)["2"]
    assert why in " ".join(str(sk.explain(model)).split())


def test_a_weight_that_something_else_reads_is_left():
    model = nn.ModuleDict({"table": nn.Embedding(256, 256), "mlp": mlp(), "more": mlp()})
    model.table.weight = model.mlp[0].weight
    model.register_buffer("row", model.mlp[2].weight.detach()[7])
    flat = torch.stack([model.more[0].weight, model.more[2].weight]).detach()
    model.more[0].weight.data, model.more[2].weight.data = flat  # one storage, but no overlap
    assert converted_names(sk.convert(model)) == ["mlp.4", "more.0", "more.2", "more.4"]
    assert "tied to table.weight" in reasons(model)["mlp.0"]
    assert "tied to row" in reasons(model)["mlp.2"]
