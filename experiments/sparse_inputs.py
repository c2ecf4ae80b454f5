"""An unpruned layer on a sparse x, over the faster of torch's products with x sparse and dense.

    python experiments/sparse_inputs.py

The stock layer gets x in CSR, in COO and already dense. The best of torch's also counts `addmm`
with a weight that is stored transposed, which `nn.Linear`'s is not. Ours gets CSR. A training step
is forward, backward and SGD.
"""

import functools
import itertools
import warnings

import common
import torch
from torch import nn

import sparsekit as sk

SHAPES = [
    (32, 5000, 64),
    (2708, 1433, 16),
    (256, 30_000, 256),
    (4000, 10_000, 128),
]  # rows, in, out
DENSITIES = [0.01, 0.3]


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.T.contiguous())
        self.bias = nn.Parameter(linear.bias.clone())

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def stepper(layer, x, grad):
    optimizer = torch.optim.SGD(layer.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        with torch.enable_grad():
            layer(x).backward(grad)
        optimizer.step()

    return step


def measure(rows, n_in, n_out, density):
    x, stock = common.pruned((rows, n_in), 1 - density), nn.Linear(n_in, n_out)
    ours, csr, coo = sk.SparseLinear.from_linear(stock), x.to_sparse_csr(), x.to_sparse_coo()
    torch.testing.assert_close(ours(csr), stock(x), rtol=1e-4, atol=1e-4)
    ways = {"ours": (ours, csr), "transposed": (Transposed(stock), csr)}
    ways |= {str(each.layout): (stock, each) for each in (x, csr, coo)}
    row, grad = (
        {"rows": rows, "in": n_in, "out": n_out, "density": density},
        torch.randn(rows, n_out),
    )
    for task, calls in {
        "inference": {name: functools.partial(*way) for name, way in ways.items()},
        "training": {name: stepper(*way, grad) for name, way in ways.items()},
    }.items():
        times = common.race(calls, rounds=7 if density < 0.1 else 3)
        own, best = times.pop("ours"), min(times.values())
        del times["transposed"]
        row |= {f"{task} ms": own * 1e3, f"{task} over stock": min(times.values()) / own}
        row[f"{task} over best"] = best / own
    return row


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse")
    cases = itertools.product(SHAPES, DENSITIES)
    common.publish("sparse_inputs", [measure(*shape, density) for shape, density in cases])
