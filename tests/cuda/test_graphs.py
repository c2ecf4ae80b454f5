"""PyTorch Geometric's layers, converted, on a GPU."""

import pytest
import torch

from ..nn.graphs.conftest import products  # noqa: F401
from ..nn.graphs.networks import EDGES, LAYERS, adjacency, edges, features, outcome, twins

pytestmark = [pytest.mark.slow, pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Sparse")]


@pytest.mark.parametrize("name", ["GCN", "SAGE", "SAGE, max", "GraphConv, mean", "GAT"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outputs_and_gradients(cuda, name, dtype, products):  # noqa: F811
    make, takes_weights = LAYERS[name]
    stock, ours = twins(make().to(cuda), dtype)
    x, edge_index = features().to(cuda, dtype).requires_grad_(), edges().to(cuda)
    weights = [(1 + torch.rand(EDGES)).to(x).requires_grad_()] * takes_weights
    matrices = [[adjacency().to(cuda, dtype)]] * (name in ("GCN", "SAGE"))
    for graph in [[edge_index], [edge_index, *weights], *matrices] * 2:
        found, expected = (outcome(each, x, *graph) for each in (ours, stock))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        edge_index[0, :5].add_(1).remainder_(len(x))
    assert bool(products) == ("max" not in name)
