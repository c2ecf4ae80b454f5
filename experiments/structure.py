"""What structure adds: blocks, and whole rows and columns.

python experiments/structure.py
"""

import common
import torch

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
                "MB": layer.nbytes / 1e6,
            }


if __name__ == "__main__":
    common.publish("structure", list(patterns()))
