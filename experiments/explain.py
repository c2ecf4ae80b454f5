"""What `sparsekit explain` costs, and whether its speed-ups come true.

    python experiments/explain.py

The checkpoints hold random layers of the shapes of two small models, which are then timed in turn
as a model would run them. The first is also explained at ten times its size: with ten times the
layers, and with layers ten times as large.
"""

import copy
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import torch
from safetensors.torch import save_file
from torch import nn

import sparsekit as sk
from sparsekit.weights.matrix import dtype_name

DECODER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
ENCODER = [*[(768, 768)] * 4, (3072, 768), (768, 3072)]
MODELS = [
    ("decoder", DECODER * 38, 0.5, torch.bfloat16),
    ("decoder", DECODER * 19, 0.5, torch.float32),
    ("encoder", ENCODER * 6, 0.9, torch.float32),
]
ROWS = [1, 16, 128]
COMMAND = """
import re, sys
from sparsekit.cli import commands, main
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
imports = peak()
main.main(["explain", sys.argv[1]])
print(peak() - imports)
"""


def cost(state, path):
    save_file(state, path)
    start = time.perf_counter()
    grown = int(subprocess.check_output([sys.executable, "-c", COMMAND, path]).split()[-1])
    return {
        "file MB": path.stat().st_size / 1e6,
        "seconds": time.perf_counter() - start,
        "MB beyond the imports": grown / 1e6,
        "largest tensor MB": max(tensor.nbytes for tensor in state.values()) / 1e6,
    }


def run(layers, inputs):
    return [layer(inputs[layer.in_features]) for layer in layers]


def truth(stock, path):
    save_file(stock.state_dict(), path)
    totals = sk.explain(path, rows=ROWS).to_dict()["totals"]
    variants = {"stock": stock, "ours": sk.convert(copy.deepcopy(stock), rows=ROWS)}
    for total in totals:
        inputs = {layer.in_features: common.inputs(layer.weight, total["rows"]) for layer in stock}
        times = common.race({k: functools.partial(run, v, inputs) for k, v in variants.items()}, 9)
        measured = times["stock"] / times["ours"]
        yield {"rows": total["rows"], "predicted": total["speedup"], "measured": measured}


def main() -> None:
    costs, truths = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        for name, shapes, sparsity, dtype in MODELS:
            weights = {shape: common.pruned(shape, sparsity, dtype) for shape in shapes}
            stock = nn.ModuleList(common.stock_layer(weights[shape]) for shape in shapes)
            case = {"model": name, "zeros": sparsity, "dtype": dtype_name(dtype)}
            truths += [case | result for result in truth(stock, path)]
            for copies, width in () if costs else [(1, 1), (10, 1), (1, 10)]:
                state = {
                    f"{i}.{key}": tensor.repeat(width, 1)
                    if tensor.ndim == 2
                    else tensor.repeat(width)
                    for i in range(copies)
                    for key, tensor in stock.state_dict().items()
                }
                costs.append({"layers": copies * len(stock)} | cost(state, path))
    common.publish("explain_cost", costs)
    common.publish("explain", truths)


if __name__ == "__main__":
    main()
