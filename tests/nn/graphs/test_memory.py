"""A graph that comes again is prepared once, and no change to it is missed."""

import gc
import weakref

import pytest
import torch

from .networks import (
    EDGES,
    NODES,
    WIDTH,
    Network,
    adjacency,
    assert_alike,
    edges,
    features,
    pyg,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

KINDS = [pyg.GCNConv, pyg.GraphConv]
WRITES = {
    "in place": lambda tensor, value: tensor.view(-1)[:9].fill_(value),
    "through data": lambda tensor, value: tensor.data.view(-1)[:9].fill_(value),
    "through NumPy": lambda tensor, value: tensor.numpy().reshape(-1)[:9].fill(value),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [edges, adjacency])
def test_layers_and_calls_share_one_pattern(kind, make, products):
    (_, ours), x, graph = twins(Network(kind)), features(), make()
    for given in (graph, graph, graph.clone()):
        ours(x, given)
    assert len(products) == 6
    assert len({id(each.pattern) for each in products}) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(kind, write):
    both, x = twins(kind(WIDTH, 5)), features().requires_grad_()
    edge_index, weights, a = edges(), torch.rand(EDGES, dtype=x.dtype), adjacency()
    for tensor, value in [(edge_index, NODES - 1), (weights, 3), (a.values(), 3), (x.detach(), 1)]:
        for _ in range(2):
            assert_alike(*both, x, edge_index, weights)
            assert_alike(*both, x, a)
        WRITES[write](tensor, value)
    assert_alike(*both, x, edge_index, weights)


def test_a_write_to_a_matrixs_indices_is_seen():
    both, x = twins(pyg.GraphConv(WIDTH, 5)), features()
    a = torch.eye(NODES, dtype=x.dtype).to_sparse_csr()
    assert_alike(*both, x, a)
    a.col_indices().numpy()[0] = 5
    assert_alike(*both, x, a)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_edges_among_more_nodes(kind):
    both, edge_index = twins(kind(WIDTH, 5)), edges()
    for nodes in (NODES, NODES + 4, NODES):
        assert_alike(*both, features(nodes), edge_index)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [edges, adjacency])
def test_training_after_inference_mode(kind, make):
    (stock, ours), x, graph = twins(Network(kind)), features(), make()
    with torch.inference_mode():
        for _ in range(2):
            torch.testing.assert_close(ours(x, graph), stock(x, graph))
        made_here = edges()
        torch.testing.assert_close(ours(x, made_here), stock(x, made_here))
    assert_alike(stock, ours, x.requires_grad_(), graph)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_do_not_pile_up_and_the_last_go_with_the_model(kind, products):
    (_, ours), patterns = twins(Network(kind)), []
    gc.disable()
    try:
        for _ in range(12):
            ours(features(), edges())
            patterns.append(weakref.ref(products[-1].pattern))
            products.clear()
        assert sum(each() is not None for each in patterns) <= 2
    finally:
        gc.enable()
    del ours
    gc.collect()
    assert not any(each() for each in patterns)
