"""A small list of edges is multiplied as it is, and gives what the stock layer gives."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from sparsekit.nn.graphs import memory
from sparsekit.ops.sparse import unsorted

from .networks import EDGES, LAYERS, NODES, WIDTH, assert_alike, edges, features, pyg, twins

SORTED = ["SAGE, max", "GraphConv, min", "GAT", "GATv2"]


@pytest.fixture(autouse=True)
def launches(products, monkeypatch):
    monkeypatch.setattr(memory, "MOST_UNSORTED", 1 << 30)
    seen, multiply = [], unsorted._multiply
    monkeypatch.setattr(unsorted, "_multiply", lambda *args: seen.append(1) or multiply(*args))
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients(name, dtype, launches):
    make, takes_weights = LAYERS[name]
    (stock, ours), x = twins(make(), dtype), features().to(dtype).requires_grad_()
    weights = torch.rand(EDGES, dtype=dtype) + 0.1
    for given in [(), (weights,), (weights.clone().requires_grad_(),)][: 1 + 2 * takes_weights]:
        assert_alike(stock, ours, x, edges(), *given)
    assert bool(launches) == (name not in SORTED)


def test_other_shapes_and_strides(launches):
    stock, ours = twins(pyg.SAGEConv((WIDTH, WIDTH), 5))
    pair, graph = (features().T.contiguous().T, features(11)), edges(targets=11)
    for each in (graph, graph.T.contiguous().T, graph[:, ::2], graph[:, :0]):
        launches.clear()
        assert_alike(stock, ours, pair, each)
        assert launches
    torch.testing.assert_close(ours(pair, graph.int()), stock(pair, graph))


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("index", [-1, NODES])
def test_an_index_out_of_range_gives_pygs_error(index, row):
    graph = edges()
    graph[row, 9] = index
    for layer in twins(pyg.SAGEConv(WIDTH, 5)):
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            layer(features(), graph)


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_second_and_batched_gradients(aggr):
    ours, graph = twins(pyg.SAGEConv(WIDTH, 2, aggr=aggr))[1], edges()
    call, x = (lambda x: ours(x, graph).square()), features().requires_grad_()
    assert torch.autograd.gradcheck(call, x, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, x, fast_mode=True)


def test_a_mode_sees_the_backward_pass():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    names, graph, x = [], edges(), features().requires_grad_()
    sums = [layer(x, graph).sum() for layer in twins(pyg.GCNConv(WIDTH, 5))]
    expected = torch.autograd.grad(sums[0], x)
    with Noting():
        torch.testing.assert_close(torch.autograd.grad(sums[1], x), expected)
    assert any(name.startswith("index_add") for name in names)


def test_edges_that_are_written_before_the_backward_pass_are_refused():
    ours, graph = twins(pyg.SAGEConv(WIDTH, 5))[1], edges()
    y = ours(features().requires_grad_(), graph)
    graph[0, 0] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("most", [0, 1 << 30])
def test_a_tangent_passes_through_the_backward_pass(most, monkeypatch):
    monkeypatch.setattr(memory, "MOST_UNSORTED", most)
    graph, x, tangents = edges(), features().requires_grad_(), []
    for layer in twins(pyg.SAGEConv(WIDTH, 5)):
        y = layer(x, graph)
        with forward_ad.dual_level():
            factor = forward_ad.make_dual(y.new_ones(()), y.new_ones(()))
            (grad,) = torch.autograd.grad((y * factor).sum(), x)
            tangents.append(forward_ad.unpack_dual(grad).tangent)
    torch.testing.assert_close(tangents[1], tangents[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("most", [0, 1 << 30])
def test_compiled_autograd(most, monkeypatch):
    monkeypatch.setattr(memory, "MOST_UNSORTED", most)
    graph, (x, other) = edges(), features().expand(2, -1, -1)
    stock, ours = twins(pyg.SimpleConv("mean"))
    stock(other := other.clone().requires_grad_(), graph).square().sum().backward()
    loss = ours(x := x.clone().requires_grad_(), graph).square().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(x.grad, other.grad)
