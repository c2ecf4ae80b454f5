"""The GPU crossover table: each backend's speed-up over `F.linear`, and how good the choice is.

    python experiments/gpu_crossover.py [--device cuda:N] [--seconds S]

It calibrates the GPU if that has not been done, and needs no network.
Sparse results are checked against float64. Times are synchronised wall times of whole layer calls,
on copies of the weight that take turns so that none stays in L2.
"""

import argparse
import functools
import itertools
import sys
import time
from pathlib import Path
from statistics import geometric_mean

sys.path.append(str(Path(__file__).parents[1]))  # for a machine where nothing can be installed

import common
import torch

import sparsekit as sk
from sparsekit.backends.registry import DENSE
from sparsekit.host import devices
from sparsekit.host.timing import Timer
from sparsekit.planned import problem_of
from sparsekit.planning import measuring, planner
from sparsekit.weights.matrix import as_matrix, dtype_name
from sparsekit.weights.numerics import Reference

SHAPES = [(4096, 4096), (3072, 10240), (1000, 3000), (28672, 8192)]
WEIGHTS = [
    (torch.float16, "2:4"),
    (torch.bfloat16, "2:4"),
    (torch.float16, 0.99),
    (torch.float32, 0.9),
    (torch.float32, 0.99),
]
ROWS = [1, 16, 100, 512, 3072, 8192]
SPARSE = ["cutlass", "cusparselt", "torch_csr"]


def crossovers(weight, end):
    problem = problem_of(as_matrix(weight))
    layers = {
        b.name: [
            common.sparse_layer(weight, backend=b.name, rows=ROWS)
            for _ in range(measuring.copies(problem, b))
        ]
        for b in planner.candidates(problem, None)
        if not (b.name == "torch_csr" and problem.structure.is_2_4)  # far too slow to be chosen
    }
    layers[DENSE.name] = [common.stock_layer(weight) for _ in layers[DENSE.name]]
    timer = Timer(7, 0.005, 0).on(weight.device)
    for rows in ROWS:
        if time.monotonic() > end:
            return
        x = common.inputs(weight, rows)
        chosen = sk.prepare(weight, rows=rows, memory_budget=float("inf")).plan(rows).backend
        reference = Reference(x[-64:], weight, common.bias_for(weight))
        wrong = [n for n in SPARSE if n in layers and not reference.accepts(layers[n][0](x)[-64:])]
        calls = {
            name: measuring.in_turn([functools.partial(layer, x) for layer in copies])
            for name, copies in layers.items()
        }
        times = {name: timing.seconds for name, timing in timer.race(calls).items()}
        yield {
            "rows": rows,
            "dense us": times[DENSE.name] * 1e6,
            **{name: times[DENSE.name] / times[name] if name in times else None for name in SPARSE},
            "wrong": " ".join(wrong),
            "chosen": chosen,
            "over fastest": times[chosen] / min(times.values()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=420, help="after which no timing starts")
    arguments = parser.parse_args()
    try:
        device = devices.checked(arguments.device)
    except sk.SparsekitError as error:
        raise SystemExit(error) from None
    common.calibrate_if_needed(device)
    end, results = time.monotonic() + arguments.seconds, []
    for shape, (dtype, sparsity) in itertools.product(SHAPES, WEIGHTS):
        if time.monotonic() > end:
            print("out of time: the table is incomplete", file=sys.stderr)
            break
        case = {"shape": "{}x{}".format(*shape), "dtype": dtype_name(dtype), "zeros": sparsity}
        weight = common.pruned(shape, sparsity, dtype).to(device)
        for result in crossovers(weight, end):
            results.append({"gpu": devices.gpu(device).label} | case | result)
            print(*results[-1].values(), file=sys.stderr, flush=True)
    if not results:
        raise SystemExit("there was no time for any case")
    common.publish("gpu_crossover", results)
    regrets = [result["over fastest"] for result in results]
    print(
        f"the choice over the fastest: mean {geometric_mean(regrets):.3f}, worst {max(regrets):.2f}"
    )
    if any(result["wrong"] for result in results):
        raise SystemExit("a backend gave a wrong result")


if __name__ == "__main__":
    main()
