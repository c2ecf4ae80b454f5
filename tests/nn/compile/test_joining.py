import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.nn.compile import joining, operators
from sparsekit.ops import joined

from ...helpers import CPU_BACKENDS, INT8_BACKENDS, pruned_linear, threads, weight_for


def joined_graph(model, x):
    """The model's operators, joined, as a function of x."""
    found = []
    torch.compile(model, backend=lambda *both: found.append(both) or both[0], fullgraph=True)(x)
    ((traced, inputs),) = found
    graph = make_fx(traced, tracing_mode="fake")(*inputs)
    joining.join(graph.graph)
    graph.graph.lint(), graph.recompile()

    def call(x):
        return graph(*(x if each.shape == x.shape else each for each in inputs))[0]

    call.graph = graph.graph
    return call


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = pruned_linear(24, 20), pruned_linear(24, 20, bias=False)
        self.c, self.last = pruned_linear(24, 20), pruned_linear(20, 5)

    def forward(self, x):
        return self.last(self.a(x) * self.b(x) + self.a(x).sin() + self.c(x.cos()))


@pytest.mark.slow
def test_only_products_with_the_same_input_are_joined():
    ours, x = sk.freeze(Branches(), backend="numba"), torch.randn(3, 24)
    call = joined_graph(ours, x)
    targets = [(n.target, n.args) for n in call.graph.nodes]
    assert [len(args[1]) for op, args in targets if op is joining.JOINED_PRODUCT] == [3, 1, 1]
    assert all(op is not operators.FROZEN_PRODUCT for op, _ in targets)
    assert torch.equal(call(x), ours(x))


@pytest.mark.slow
@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize("backend", [*CPU_BACKENDS, *INT8_BACKENDS])
def test_one_launch_gives_what_each_product_does(backend, has_biases):
    def prepared(name, n_out):
        quantize = "int8" if name in INT8_BACKENDS else None
        return sk.prepare(weight_for(name, (n_out, 520)), backend=name, quantize=quantize)

    weights = [prepared(backend, 300), prepared("numba_bitmask_gemm", 36), prepared(backend, 4)]
    biases = [torch.randn(each.shape[0]) for each in weights if has_biases]
    for rows, team in [(0, 1), (1, 1), (1, 3), (19, 2), (150, 3)]:
        x, y = torch.randn(rows, 520), torch.full((rows * 340,), torch.nan)
        with threads(team):
            joined.bind(list(map(planned_of, weights)), rows)(x, biases, y)
            each = [sk.linear(x, w, biases[i] if biases else None) for i, w in enumerate(weights)]
        torch.testing.assert_close(y, torch.cat([part.flatten() for part in each]))
