"""What structure adds: blocks, whole rows and columns, and a huge, nearly empty matrix.

python experiments/structure.py
"""

import common
import numpy as np
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.weights import synthetic

SHAPE, SPARSITY = (3072, 768), 0.75


def patterns():
    whole = (torch.rand(SHAPE[0], 1) < 0.5) & (torch.rand(SHAPE[1]) < 0.5)
    weights = {
        name: synthetic.pruned(SHAPE, SPARSITY, name)
        for name in ("unstructured", "skewed", "block")
    }
    weights["whole rows and columns"] = synthetic.pruned(SHAPE, 0) * whole
    for name, weight in weights.items():
        for rows in (1, 128):
            x, layer = common.inputs(weight, rows), common.sparse_layer(weight)
            common.check(layer(x), x, weight, name)
            times = common.race(
                common.dense_calls(weight, x) | {"ours": lambda x=x, layer=layer: layer(x)}
            )
            yield {
                "case": name,
                "rows": rows,
                "backend": layer.plan(rows).backend,
                "over F.linear": times["F.linear"] / times["ours"],
                "over best dense": common.best_dense(times) / times["ours"],
                "over scipy": None,
                "MB": layer.nbytes / 1e6,
            }


def huge():
    random, side, nnz = np.random.default_rng(0), 100_000, 10**6
    a = scipy.sparse.csr_array(
        (random.random(nnz), random.integers(side, size=(2, nnz))), (side, side)
    )
    packed = sk.prepare(a)
    for b in (random.random(side), random.random((side, 16))):
        np.testing.assert_allclose(sk.matmul(packed, b), a @ b)
        times = common.race({"scipy": lambda b=b: a @ b, "ours": lambda b=b: sk.matmul(packed, b)})
        yield {
            "case": "100,000 square, a million entries, float64",
            "rows": b.size // side,
            "backend": packed.plan(b.size // side).backend,
            "over scipy": times["scipy"] / times["ours"],
            "MB": packed.nbytes / 1e6,
        }


if __name__ == "__main__":
    common.publish("structure", [*patterns(), *huge()])
