"""A converted graph layer gives what the stock one gives."""

import pytest
import torch

import sparsekit as sk
from sparsekit.nn.graphs.layers import GraphLayer

from .networks import (
    EDGES,
    LAYERS,
    NODES,
    WIDTH,
    adjacency,
    assert_alike,
    edges,
    features,
    pyg,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients_with_a_list_of_edges(name, products):
    make, takes_weights = LAYERS[name]
    (stock, ours), x, edge_index = twins(make()), features().requires_grad_(), edges()
    weights = torch.rand(EDGES, dtype=x.dtype) * (torch.arange(EDGES) != 3)
    cases = [(), (weights,), ((weights + 0.1).requires_grad_(),)] if takes_weights else [()]
    for given in cases * 2:
        products.clear()
        assert_alike(stock, ours, x, edge_index, *given)
        assert products


@pytest.mark.parametrize("name", ["GCN", "SAGE", "SAGE, max", "GIN", "GraphConv, mean", "APPNP"])
def test_outputs_and_gradients_with_a_matrix(name, products):
    (stock, ours), x, a = twins(LAYERS[name][0]()), features().requires_grad_(), adjacency()
    for _ in range(2):
        assert_alike(stock, ours, x, a)
    assert products


def test_other_forms_of_a_graph():
    from torch_geometric import EdgeIndex

    (stock, ours), x = twins(pyg.GraphConv(WIDTH, 5)), features().requires_grad_()
    in_order = EdgeIndex(edges(), sparse_size=(NODES, NODES)).sort_by("col")[0]
    others = adjacency(torch.sparse_coo), adjacency(torch.sparse_csc), edges().T.contiguous().T
    assert_alike(*twins(pyg.SAGEConv(WIDTH, 5), torch.float32), x.float(), in_order)
    for graph in (EdgeIndex(edges()), *others, edges()[:, :0]):
        assert_alike(stock, ours, x, graph)
    assert_alike(stock, ours, x, adjacency().requires_grad_())


@pytest.mark.parametrize("kind", [pyg.SAGEConv, pyg.GraphConv, pyg.GATConv])
def test_two_kinds_of_nodes(kind, products):
    settings = {"add_self_loops": False} if kind is pyg.GATConv else {}
    stock, ours = twins(kind((WIDTH, WIDTH), 5, **settings))
    sources, targets, edge_index = features(), features(11), edges(targets=11)
    assert_alike(stock, ours, (sources, targets), edge_index)
    assert_alike(stock, ours, (sources, None), edge_index, size=(NODES, 11))
    assert len(products) == 2


def test_a_stack_of_features_on_one_graph(products):
    stock, ours = twins(pyg.GCNConv(WIDTH, 5))
    assert_alike(stock, ours, torch.stack([features(), features()]).requires_grad_(), edges())
    assert products


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_ties_share_their_gradient_as_they_do_in_stock(aggr, products):
    x = features().round().relu().requires_grad_()
    assert_alike(*twins(pyg.SAGEConv(WIDTH, 5, aggr=aggr)), x, edges())
    assert products


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_a_nan_reaches_only_its_neighbours(aggr):
    (stock, ours), x, edge_index = twins(pyg.SAGEConv(WIDTH, 5, aggr=aggr)), features(), edges()
    x[0, 1] = torch.nan
    torch.testing.assert_close(ours(x, edge_index), stock(x, edge_index), equal_nan=True)


@pytest.mark.parametrize("name", ["GraphConv, mean", "GraphConv, min", "GCN"])
def test_second_derivatives(name):
    _, ours = twins(LAYERS[name][0]())
    x, weights, edge_index = features(), 1 + torch.rand(EDGES, dtype=torch.float64), edges()
    inputs = x.requires_grad_(), weights.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, w: ours(x, edge_index, w), inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["GCN", "SAGE", "SAGE, max"])
def test_autocast_and_16_bits(name):
    (stock, ours), x, edge_index = twins(LAYERS[name][0](), torch.float32), features(), edges()
    with torch.autocast("cpu"):
        found, expected = (each(x.float(), edge_index) for each in (ours, stock))
    torch.testing.assert_close(found, expected, atol=0.06, rtol=0.03)
    found, expected = (each.bfloat16()(x.bfloat16(), edge_index) for each in (ours, stock))
    torch.testing.assert_close(found, expected, atol=0.06, rtol=0.03)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_transforms_see_stock_operations():
    (stock, ours), x, edge_index = twins(pyg.GCNConv(WIDTH, 5)), features(), edges()
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        found, expected = (transform(each)(x, edge_index) for each in (ours, stock))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("index", [-1, NODES, 2**32 + 1])
@pytest.mark.parametrize("row", [0, 1])
def test_an_edge_to_a_missing_node_raises_the_stock_error(index, row):
    (stock, ours), edge_index = twins(pyg.SAGEConv(WIDTH, 5)), edges()
    edge_index[row, 7] = index
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        stock(features(), edge_index)
    with pytest.raises(expected.type):
        ours(features(), edge_index)


def test_a_matrix_with_a_bad_index_is_refused():
    (_, ours), a = twins(pyg.SAGEConv(WIDTH, 5)), adjacency()
    a.col_indices()[4] = NODES
    with pytest.raises(ValueError, match=f"column index {NODES}"):
        ours(features(), a)


class Scaled(pyg.MessagePassing):
    def forward(self, x, edge_index, weights):
        return self.propagate(edge_index, x=x, weights=weights)

    def message(self, x_j, weights):
        return x_j * weights.unsqueeze(-1)

    def update(self, total, x):
        return total - x


class Squared(pyg.GraphConv):
    """It inherits a `message_and_aggregate` that no longer agrees with its messages."""

    def message(self, x_j, edge_weight):
        return x_j * x_j


class Shifted(Scaled):
    def message(self, x_j, weights):
        return x_j + weights.unsqueeze(-1)


@pytest.mark.parametrize("make", [Scaled, Shifted, lambda: Squared(WIDTH, 5)])
def test_a_layer_of_the_users_is_a_product_only_if_its_messages_are(make, products):
    weights = torch.rand(EDGES, dtype=torch.float64, requires_grad=True)
    assert_alike(*twins(make()), features(), edges(), weights)
    assert bool(products) == (make is Scaled)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pyg.TransformerConv(WIDTH, 5), "more than weighted neighbours"),
        (lambda: pyg.SAGEConv(WIDTH, 5, aggr="median"), "not a sum, a mean"),
    ],
)
def test_other_layers_are_left_with_a_reason(make, reason):
    stock, ours = twins(make())
    assert not isinstance(ours, GraphLayer)
    assert reason in " ".join(str(sk.explain(ours)).split())
    assert_alike(stock, ours, features(), edges())


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_x_may_be_written_to_before_the_backward_pass(aggr):
    def gradients(layer):
        h = x * 1
        h += layer(h, edge_index, weights)
        return torch.autograd.grad(h.square().sum(), [x, weights])

    x, edge_index = features().requires_grad_(), edges()
    weights = torch.rand(EDGES, dtype=x.dtype, requires_grad=True)
    torch.testing.assert_close(*map(gradients, twins(pyg.SimpleConv(aggr))))


def test_a_hook_that_writes_to_the_normalised_weights_spoils_no_later_call():
    def halve(_, inputs):
        inputs[2]["edge_weight"].data.mul_(0.5)

    both, x, edge_index = twins(pyg.GCNConv(WIDTH, 5)), features(), edges()
    assert_alike(*both, x, edge_index)
    hooks = [each.register_propagate_forward_pre_hook(halve) for each in both]
    for _ in range(2):
        assert_alike(*both, x, edge_index)
    for hook in hooks:
        hook.remove()
    assert_alike(*both, x, edge_index)


def test_hooks_on_the_aggregation_are_called():
    both, x, seen = twins(pyg.SAGEConv(WIDTH, 5)), features().requires_grad_(), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        both[1](x, edges())
    assert both[1].aggr_module in seen
    for layer in both:
        layer.aggr_module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
    assert_alike(*both, x, edges())


def test_hooks_and_explainers_see_the_messages():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    both, x, edge_index = twins(pyg.SAGEConv(WIDTH, 5)), features(), edges()
    hooks = [each.register_message_forward_hook(lambda *given: given[2] ** 2) for each in both]
    assert_alike(*both, x, edge_index)
    mask = torch.rand(EDGES, dtype=x.dtype)
    for layer, hook in zip(both, hooks, strict=True):
        hook.remove()
        set_masks(layer, mask, edge_index)
    assert_alike(*both, x, edge_index)
    for layer in both:
        clear_masks(layer)
    assert_alike(*both, x, edge_index)
