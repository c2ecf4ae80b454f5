"""What sparsekit itself costs: a call, planning, packing, and the first call of a process.

python experiments/overheads.py
"""

import functools
import itertools
import os
import subprocess
import sys
import tempfile

import common
import torch

import sparsekit as sk
from sparsekit.planning import planner

REPEATS = 100  # calls for each change of the gradient mode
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


def layer_calls(weight, is_training):
    layers = {"nn.Linear": common.stock_layer(weight)}
    for name in ("numba", "dense"):
        layers[f"SparseLinear on {name}"] = common.sparse_layer(weight, backend=name)
    x, mode = common.inputs(weight, 1), "with gradients" if is_training else "under no_grad"

    def repeat(layer):
        with torch.set_grad_enabled(is_training):
            for _ in range(REPEATS):
                layer(x)

    return {
        f"a 16x16 {name}, {mode}": functools.partial(repeat, layer.requires_grad_(is_training))
        for name, layer in layers.items()
    }


def calls():
    weight = common.pruned((16, 16), 0.5)
    times = common.race(layer_calls(weight, False) | layer_calls(weight, True), 61)
    yield from ((name, seconds / REPEATS) for name, seconds in times.items())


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
