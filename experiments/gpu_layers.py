"""One layer on a GPU, over cuBLAS: frozen in a CUDA graph, and converted in eager calls.

    python experiments/gpu_layers.py

Each case is planned for its one row count, and checked against float64. Copies of the layer take
turns, so that each is read from memory, as in a model.
"""

import functools
import itertools
import warnings

import common
import torch
from torch import nn

import sparsekit as sk
from sparsekit.host import devices, gpu_timing
from sparsekit.host.timing import Timer
from sparsekit.planning.measuring import in_turn
from sparsekit.weights import synthetic
from sparsekit.weights.numerics import Reference

SHAPES = [
    (1024, 4096),
    (2048, 2048),
    (5632, 2048),
    (4096, 4096),
    (14336, 4096),
    (4096, 14336),
    (28672, 8192),
]
CASES = [  # zeros, quantize, and the row counts
    *((zeros, None, (1, 2)) for zeros in (0.5, 0.7, 0.9)),
    (0.5, "int8", (1,)),
    *(
        (zeros, quantize, (1, 16, 32, 1024))
        for zeros, quantize in [("2:4", None), ("2:4", "int8"), (0.0, "int8")]
    ),
]


def as_model(weight):
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return nn.Sequential(linear)


def in_copies(make, weight):
    first = make(as_model(weight))
    size = getattr(first[0], "nbytes", weight.nbytes)
    count = min(5 * devices.gpu(weight.device).l2 // (2 * size) + 1, 100)
    return [first, *(make(as_model(weight)) for _ in range(count))]


def measure(weight, quantize, rows):
    options = {"rows": rows, "quantize": quantize}
    models = {
        "stock": in_copies(lambda model: model, weight),
        "frozen": in_copies(functools.partial(sk.freeze, **options), weight),
        "converted": in_copies(functools.partial(sk.convert, **options), weight),
    }
    x, layer = torch.randn_like(weight[:1].expand(rows, -1).contiguous()), models["frozen"][0][0]
    reference = Reference(x[-4:], layer.weight.detach().clone(), None)
    calls = {name: [functools.partial(each, x) for each in own] for name, own in models.items()}
    if not all(reference.accepts(calls[name][0]()[-4:]) for name in ("frozen", "converted")):
        raise SystemExit(f"a result is wrong for {tuple(weight.shape)} at {rows} rows")
    for call in itertools.chain(*calls.values()):  # each copy's first call plans its route
        call()
    graph = gpu_timing.on_the_device({n: calls[n] for n in ("stock", "frozen")}, weight.device, 9)
    eager = {name: in_turn(calls[name]) for name in ("stock", "converted")}
    eager = Timer(7, 0.003, 0).on(weight.device).race(eager)
    is_ours = isinstance(layer, sk.SparseLinear)
    return {
        "backend": layer.plan(rows).backend if is_ours else "dense",
        "size": layer.nbytes / weight.nbytes if is_ours else 1.0,
        "graph_us": graph["frozen"].seconds * 1e6,
        "stock_graph_us": graph["stock"].seconds * 1e6,
        "eager_us": eager["converted"].seconds * 1e6,
        "stock_eager_us": eager["stock"].seconds * 1e6,
    }


def main():
    warnings.filterwarnings("ignore", "no layer was converted")
    device, results = devices.checked("cuda"), []
    for shape, (zeros, quantize, counts) in itertools.product(SHAPES, CASES):
        weight = synthetic.pruned_on(device, shape, zeros).bfloat16()
        for rows in counts:
            case = {"n_out": shape[0], "n_in": shape[1], "zeros": zeros, "rows": rows}
            results.append(
                case | {"format": quantize or "bfloat16"} | measure(weight, quantize, rows)
            )
    common.publish_for_a_gpu("gpu_layers", results)


if __name__ == "__main__":
    main()
