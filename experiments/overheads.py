"""What sparsekit itself costs: a call, planning, packing, and the first call of a process.

python experiments/overheads.py
"""

import itertools
import os
import subprocess
import sys
import tempfile

import common
import torch

import sparsekit as sk
from sparsekit.planning import planner

FIRST_CALL = """
import time, torch, sparsekit as sk
from sparsekit.weights.synthetic import pruned
linear, x, build = torch.nn.Linear(768, 3072), torch.ones(128, 768), sk.SparseLinear.from_linear
linear.weight.data = pruned((3072, 768), 0.7)
start = time.perf_counter()
layer = build(linear)
built = time.perf_counter()
layer(x)
print(built - start, time.perf_counter() - built)
"""


def calls():
    weight = common.pruned((16, 16), 0.5)
    x, stock = common.inputs(weight, 1), common.stock_layer(weight)
    layers = {name: common.sparse_layer(weight, backend=name) for name in ("numba", "dense")}
    named = {"nn.Linear": stock} | {
        f"SparseLinear on {name}": layer for name, layer in layers.items()
    }
    times = common.race({name: lambda layer=layer: layer(x) for name, layer in named.items()}, 31)
    yield from ((f"a whole call of a 16x16 {name}", seconds) for name, seconds in times.items())
    with torch.enable_grad():
        trained = {name: layer.requires_grad_() for name, layer in named.items()}
        times = common.race({name: lambda m=layer: m(x) for name, layer in trained.items()}, 31)
    yield from ((f"a 16x16 {name}, with gradients on", seconds) for name, seconds in times.items())


def planning():
    weight = common.pruned((4096, 4096), 0.5)
    packed, fresh = sk.prepare(weight), itertools.count(2000)
    timed = {
        "planning a repeated row count": lambda: packed.plan(16),
        "planning a new row count": lambda: packed.plan(next(fresh)),
        "choosing a weight's layouts": lambda: planner.select(
            packed._planned.estimator, packed._planned.options
        ),
    }
    yield from common.race(timed).items()
    yield from common.race(
        {"analysing and packing 4096x4096 at 50%": lambda: sk.prepare(weight)}, 5
    ).items()


def first_calls():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            environment = os.environ | {"SPARSEKIT_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)
            for step, seconds in zip(("from_linear", "call"), output.split(), strict=True):
                yield f"the first {step} from a {state} cache", float(seconds)


if __name__ == "__main__":
    found = itertools.chain(calls(), planning(), first_calls())
    common.publish("overheads", [{"what": what, "seconds": seconds} for what, seconds in found])
