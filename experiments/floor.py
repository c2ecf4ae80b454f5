"""The most that a layer loses to `nn.Linear`, with default options and when told its row count.

    python experiments/floor.py

The cases are those where it has least to gain: small layers and few zeros. The worst are timed
again, at length, and it is that second figure that counts.
"""

import functools
import itertools

import common
import torch

from sparsekit.weights.matrix import dtype_name

SHAPES = [(64, 200), (300, 500), (640, 1280), (2500, 900)]
SPARSITIES = [0.0, 0.1, 0.25, 0.4, 0.6]
ROWS = [1, 3, 7, 20, 50, 400]
TIMED_AGAIN = 8


def loss(case, told, rounds):
    dtype, shape, sparsity, rows = case
    weight = common.pruned(shape, sparsity, dtype)
    x, stock = common.inputs(weight, rows), common.stock_layer(weight)
    ours = common.sparse_layer(weight, rows=rows if told else None)
    common.check(ours(x), x, weight, "the layer")
    calls = {layer: functools.partial(layer, x) for layer in (stock, ours)}
    times = common.race(calls, rounds, 0.002)
    return times[ours] / times[stock], ours.plan(rows).backend


def main() -> None:
    cases = list(itertools.product([torch.float32, torch.bfloat16], SHAPES, SPARSITIES, ROWS))
    results = []
    for told in (False, True):
        suspects = sorted(cases, key=lambda case: loss(case, told, 5))[-TIMED_AGAIN:]
        again = {case: loss(case, told, 51) for case in suspects}
        for case in sorted(again, key=again.get, reverse=True)[:3]:
            dtype, shape, sparsity, rows = case
            results.append(
                {
                    "options": "rows given" if told else "default",
                    "time over nn.Linear's": again[case][0],
                    "backend": again[case][1],
                    "dtype": dtype_name(dtype),
                    "shape": "{}x{}".format(*shape),
                    "sparsity": sparsity,
                    "rows": rows,
                }
            )
    common.publish("floor", results)


if __name__ == "__main__":
    main()
