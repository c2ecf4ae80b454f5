"""Graphs, and layers of PyTorch Geometric's, for comparing a converted one with its stock twin."""

import copy

import torch
from torch import nn

import sparsekit as sk

from ...helpers import geometric_layers

pyg = geometric_layers()

NODES, EDGES, WIDTH = 30, 140, 6

# Each has a function that makes it, and says whether it takes a weight for each edge.
LAYERS = {
    "GCN": (lambda: pyg.GCNConv(WIDTH, 5), True),
    "GCN, improved": (lambda: pyg.GCNConv(WIDTH, 5, improved=True), True),
    "GCN, no loops": (lambda: pyg.GCNConv(WIDTH, 5, add_self_loops=False), True),
    "GCN, as given": (lambda: pyg.GCNConv(WIDTH, 5, normalize=False), True),
    "GCN, cached": (lambda: pyg.GCNConv(WIDTH, 5, cached=True), False),
    "GCN, reversed": (lambda: pyg.GCNConv(WIDTH, 5, flow="target_to_source"), True),
    "SAGE": (lambda: pyg.SAGEConv(WIDTH, 5), False),
    "SAGE, max": (lambda: pyg.SAGEConv(WIDTH, 5, aggr="max", project=True), False),
    "GIN": (lambda: pyg.GINConv(nn.Linear(WIDTH, 5), train_eps=True), False),
    "GraphConv": (lambda: pyg.GraphConv(WIDTH, 5), True),
    "GraphConv, mean": (lambda: pyg.GraphConv(WIDTH, 5, aggr="mean"), True),
    "GraphConv, min": (lambda: pyg.GraphConv(WIDTH, 5, aggr="min"), True),
    "SGC": (lambda: pyg.SGConv(WIDTH, 5, K=2), True),
    "APPNP": (lambda: pyg.APPNP(3, 0.1), True),
    "TAG": (lambda: pyg.TAGConv(WIDTH, 5), True),
    "ARMA": (lambda: pyg.ARMAConv(WIDTH, 5, num_stacks=2, num_layers=2), True),
    "LightGCN": (lambda: pyg.LGConv(), True),
    "Cheb": (lambda: pyg.ChebConv(WIDTH, 5, K=3), False),
    "GAT": (lambda: pyg.GATConv(WIDTH, 5, heads=3), False),
    "GATv2": (lambda: pyg.GATv2Conv(WIDTH, 5, heads=2), False),
}


class Network(nn.Module):
    def __init__(self, kind=pyg.GCNConv):
        super().__init__()
        self.first, self.second = kind(WIDTH, 8), kind(8, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def features(nodes=NODES):
    return torch.randn(nodes, WIDTH, dtype=torch.float64)


def edges(sources=NODES, targets=NODES):
    """In no order, with loops and repeats. The last two nodes have none."""
    return torch.stack([torch.randint(nodes - 2, (EDGES,)) for nodes in (sources, targets)])


def adjacency(layout=torch.sparse_csr):
    dense = torch.rand(NODES, NODES, dtype=torch.float64) * (torch.rand(NODES, NODES) < 0.2)
    return dense.to_sparse(layout=layout)


def twins(module, dtype=torch.float64):
    """A stock module, and a converted copy."""
    return module.to(dtype), sk.convert(copy.deepcopy(module))


def outcome(module, *inputs, **named):
    """The output, and the gradients of the parameters and of the inputs that require one."""
    y = module(*inputs, **named)
    leaves = [each for each in inputs if getattr(each, "requires_grad", False)]
    grad = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)
    return y, torch.autograd.grad(y, [*leaves, *module.parameters()], grad, allow_unused=True)


def assert_alike(stock, ours, *inputs, **named):
    torch.testing.assert_close(outcome(ours, *inputs, **named), outcome(stock, *inputs, **named))
