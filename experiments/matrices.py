"""Sparse matrices beside scipy and torch CSR: products, gradients, and a solve.

    python experiments/matrices.py

The matrices are none that calibration times. Each product is checked against scipy's.
"""

import functools
import warnings

import common
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch

import sparsekit as sk
from sparsekit.weights import synthetic
from sparsekit.weights.numerics import SparseReference

COLUMNS = [1, 16, 100]


def laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))


def matrices():
    yield "graph", synthetic.graph(5_000, 40_000, 0.7, seed=1)
    yield "graph", synthetic.graph(100_000, 1_000_000, 0.7, seed=1)
    yield "graph", synthetic.graph(1_000_000, 10_000_000, 0.7, seed=1)
    yield "Laplacian", laplacian(600)


def as_torch(a, index=np.int32):
    arrays = a.indptr.astype(index), a.indices.astype(index), a.data
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), a.shape)


def products(name, a):
    tensor, csc = as_torch(a), a.tocsc()
    size = sum(each.nbytes for each in (tensor.crow_indices(), tensor.col_indices(), a.data))
    for columns in COLUMNS:
        packed = sk.prepare(a, rows=columns)
        b = torch.randn(a.shape[1], columns, dtype=packed.dtype).squeeze(1)
        calls = {
            "prepared": functools.partial(sk.matmul, packed, b),
            "raw": functools.partial(sk.matmul, a, b.numpy()),
            "scipy": functools.partial(a.__matmul__, b.numpy()),
            "raw CSC": functools.partial(sk.matmul, csc, b.numpy()),
            "scipy CSC": functools.partial(csc.__matmul__, b.numpy()),
            "torch": functools.partial(torch.matmul, tensor, b),
        }
        reference = SparseReference(a.astype(np.float64), b)
        if not all(reference.accepts(torch.as_tensor(call())) for call in calls.values()):
            raise SystemExit(f"a product with a {name} is wrong at {columns} columns")
        times = common.race(calls, rounds=7 if a.nnz > 5e6 else 15)
        yield {
            "matrix": name,
            "rows": a.shape[0],
            "entries": a.nnz,
            "columns": columns,
            "ms": times["prepared"] * 1e3,
            "over torch CSR": times["torch"] / times["prepared"],
            "over scipy": times["scipy"] / times["prepared"],
            "raw over scipy": times["scipy"] / times["raw"],
            "raw CSC over scipy": times["scipy CSC"] / times["raw CSC"],
            "predicted over measured": packed.plan(columns).seconds / times["prepared"],
            "bytes over CSR": packed.nbytes / size,
        }


def gradients(a, columns):
    """Forward and backward, against `torch.sparse.mm` on whichever of CSR and COO is faster."""
    packed, b = sk.prepare(a), torch.randn(a.shape[1], columns, requires_grad=True)
    values, grad = torch.tensor(a.data, requires_grad=True), torch.randn(a.shape[0], columns)
    peers = {"csr": as_torch(a), "coo": as_torch(a).to_sparse_coo()}

    def both_ways(product, *leaves):
        return lambda: torch.autograd.grad(product(), [b, *leaves], grad)

    of_b = {k: both_ways(functools.partial(torch.sparse.mm, m, b)) for k, m in peers.items()}
    of_b["ours"] = both_ways(lambda: packed @ b)
    # Only this form of torch's keeps the matrix's gradient sparse throughout. With 32-bit indices,
    # its gradient of b is wrong at this size.
    trained = as_torch(a, np.int64).requires_grad_()
    of_both = {
        "csr": both_ways(lambda: torch.sparse.mm(trained, b, "sum"), trained),
        "ours": both_ways(lambda: packed.with_values(values) @ b, values),
    }
    for what, calls in {"b": of_b, "b and the values": of_both}.items():
        for ours, theirs in zip(calls["ours"](), calls["csr"](), strict=True):
            theirs = theirs.values() if theirs.is_sparse_csr else theirs
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)
        times = common.race(calls, rounds=7)
        ours = times.pop("ours")
        yield {
            "what": f"gradient of {what}, {columns} columns",
            "speed": min(times.values()) / ours,
        }


def solve(side):
    a = laplacian(side)
    operator, b = sk.prepare(a, rows=1), np.ones(a.shape[0])
    calls = {
        name: functools.partial(scipy.sparse.linalg.cg, matrix, b, maxiter=100)
        for name, matrix in {"scipy": a, "ours": operator}.items()
    }
    np.testing.assert_allclose(calls["ours"]()[0], calls["scipy"]()[0], rtol=1e-6)
    times = common.race(calls, rounds=9)
    return {"what": f"cg, {a.shape[0]:,} unknowns", "speed": times["scipy"] / times["ours"]}


def main() -> None:
    found = [row for name, a in matrices() for row in products(name, a)]
    common.publish("matrices", found)
    graph = synthetic.graph(100_000, 1_000_000, 0.7, seed=1)
    with torch.enable_grad():
        uses = [row for columns in (16, 128) for row in gradients(graph, columns)]
    common.publish("matrix_uses", [*uses, solve(200), solve(600)])


if __name__ == "__main__":
    main()
