"""Two-layer graph networks of PyTorch Geometric's, stock and converted.

    python experiments/graph_networks.py [large] [small] [sampled] [others] [memory]

Each stock model is given an `edge_index`, and a CSR tensor. A GCN also runs with `cached=True`, and
the faster counts. A training step is forward, backward and Adam. Outputs are checked against stock.

torch gets huge pages, which make stock two or three times as fast. To time it as it is installed,
set THP_MEM_ALLOC_ENABLE=0.
"""

import copy
import itertools
import os
import sys
import warnings

import common
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch_geometric import nn as layers

import sparsekit as sk
from sparsekit.host import pages
from sparsekit.weights import synthetic

KINDS = {
    "GCN": layers.GCNConv,
    "SAGE": layers.SAGEConv,
}
OTHERS = {
    "SAGE, max": lambda n_in, n_out: layers.SAGEConv(n_in, n_out, aggr="max"),
    "GIN": lambda n_in, n_out: layers.GINConv(torch.nn.Linear(n_in, n_out)),
    "GraphConv": layers.GraphConv,
    "SGC": lambda n_in, n_out: layers.SGConv(n_in, n_out, K=2),
    "GAT": lambda n_in, n_out: layers.GATConv(n_in, n_out // 4, heads=4),
    "GATv2": lambda n_in, n_out: layers.GATv2Conv(n_in, n_out // 4, heads=4),
}


class Network(torch.nn.Module):
    def __init__(self, kind, widths, **settings):
        super().__init__()
        self.first, self.second = (kind(*pair, **settings) for pair in itertools.pairwise(widths))

    def forward(self, x, graph):
        return self.second(self.first(x, graph).relu(), graph)


def graph(nodes, edges, seed=0):
    """A power-law graph, as an `edge_index` in no order and as a CSR tensor."""
    a = synthetic.graph(nodes, edges, 0.5, seed).tocoo()
    edge_index = torch.from_numpy(np.stack([a.col, a.row])).long()[:, torch.randperm(a.nnz)]
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), torch.ones(a.nnz), a.shape)
    return {"edge_index": edge_index, "CSR": matrix.coalesce().to_sparse_csr()}


def stepper(model, x, graphs, trains):
    """A function that takes the next graph. If there are several, each comes in new tensors."""
    turns, optimizer = itertools.cycle(graphs), torch.optim.Adam(model.parameters(), 1e-4)
    labels = torch.randint(4, (len(x),))

    def step():
        given = next(turns).clone() if len(graphs) > 1 else graphs[0]
        with torch.set_grad_enabled(trains):
            y = model(x, given)
            if trains:
                optimizer.zero_grad()
                F.cross_entropy(y, labels).backward()
                optimizer.step()

    return step


def measure(name, kind, nodes, edges, widths, batches=1, forms=("edge_index", "CSR")):
    x, graphs = torch.randn(nodes, widths[0]), [graph(nodes, edges, n) for n in range(batches)]
    stock = Network(kind, widths)
    for trains in (False, True):
        calls = {}
        for form in forms:
            given = [each[form] for each in graphs]
            models = {"stock": copy.deepcopy(stock), "ours": sk.convert(copy.deepcopy(stock))}
            if name == "GCN" and batches == 1:
                models["cached"] = Network(kind, widths, cached=True)
            with torch.no_grad():
                found, expected = (models[each](x, given[0]) for each in ("ours", "stock"))
            if (found - expected).norm() > 1e-5 * expected.norm():
                raise SystemExit(f"the converted {name} is wrong")
            calls |= {(way, form): stepper(m, x, given, trains) for way, m in models.items()}
        times = common.race(calls, rounds=7 if edges > 5e5 else 25)
        row = {"model": name, "nodes": nodes, "edges": edges, "widths": "-".join(map(str, widths))}
        row |= {"graphs": batches, "task": "training" if trains else "inference"}
        for form in ("edge_index", "CSR"):
            best = min(times.get((way, form), np.inf) for way in ("stock", "cached"))
            row[f"PyG {form} ms"] = best * 1e3 if form in forms else None
            row[f"ours {form} ms"] = times["ours", form] * 1e3 if form in forms else None
        yield row


def large():
    for (name, kind), widths in itertools.product(KINDS.items(), [(64, 64, 64), (128, 128, 40)]):
        yield from measure(name, kind, 100_000, 1_000_000, widths)


def small():
    for name, kind in KINDS.items():
        yield from measure(name, kind, 2708, 10_556, (1433, 16, 7))


def sampled():
    sizes = [
        (600, 1300, (32, 32, 8)),
        (4000, 6000, (50, 64, 16)),
        (40_000, 110_000, (100, 128, 47)),
    ]
    for (name, kind), size in itertools.product(KINDS.items(), sizes):
        yield from measure(name, kind, *size, batches=5)


def others():
    for name, kind in OTHERS.items():
        yield from measure(name, kind, 50_000, 600_000, (48, 96, 20), forms=["edge_index"])


def memory():
    """What a converted GCN keeps after a training step, beside the user's own `edge_index`."""
    for nodes in (1000, 100_000, 1_000_000):  # the first loads the kernels
        edge_index, x = graph(nodes, 10 * nodes)["edge_index"], torch.randn(nodes, 16)
        model = sk.convert(Network(layers.GCNConv, (16, 16, 16)))
        stepper(model, x, [edge_index], trains=True)()
        pages.release_freed_memory()
        before, count = psutil.Process().memory_info().rss, edge_index.shape[1]
        del model, edge_index
        pages.release_freed_memory()
        freed = before - psutil.Process().memory_info().rss
        if nodes > 1000:
            yield {"nodes": nodes, "edges": count, "bytes an edge": freed / count - 16}


def main():
    warnings.filterwarnings("ignore", "Sparse")
    pages_used = "" if os.environ["THP_MEM_ALLOC_ENABLE"] == "1" else "_no_huge_pages"
    for name in sys.argv[1:] or ["large", "small", "sampled", "others", "memory"]:
        common.publish(f"graph_networks_{name}{pages_used}", list(globals()[name]()))


if __name__ == "__main__":
    main()
