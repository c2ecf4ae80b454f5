"""One int8 layer with default options, beside torch's dense int8 products and the best float32.

    python experiments/int8_layers.py
    experiments/on avx2 python experiments/int8_layers.py

With many rows, each figure is a geometric mean over three shapes. With few, enough layers take
turns that their weights come from memory. oneDNN is handed x already rounded, which favours it.
"""

import functools
import warnings
from statistics import geometric_mean

import common
import torch

from sparsekit.weights.formats.quantized import quantized
from sparsekit.weights.matrix import as_matrix
from sparsekit.weights.numerics import Reference

MANY = [((3072, 768), 128), ((1024, 4096), 96), ((2304, 1536), 400)]
FEW_SHAPE, FEW_ROWS = (5632, 2048), (1, 4, 16)
PAST_CACHE = 128 << 20
SPARSITIES = (0.0, 0.5, "2:4", 0.7, 0.9)


def dynamic(codes, scales, bias, x):
    zeros = torch.zeros(len(codes), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(codes, scales.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(weight, bias)
    return functools.partial(torch.ops.quantized.linear_dynamic, x, packed, False)


def one_dnn(codes, scales, bias, x):
    step, zeros = float(x.abs().max()) / 127, torch.zeros(len(codes), dtype=torch.int64)
    inputs = (x / step + 128).round().to(torch.uint8), step, 128
    weight = torch.ops.onednn.qlinear_prepack(codes, list(x.shape)), scales, zeros
    outputs = 1.0, 0, torch.float32, "none", [], ""
    return functools.partial(torch.ops.onednn.qlinear_pointwise, *inputs, *weight, bias, *outputs)


def library_calls(weight, x, copies):
    """Each of torch's int8 products that this build and CPU have."""
    matrix, calls = quantized(as_matrix(weight), "int8"), {}
    operands = matrix.dense_codes, matrix.scales.clamp(min=1e-30), common.bias_for(weight), x
    for make in (dynamic, one_dnn):
        try:
            with warnings.catch_warnings(action="ignore"):
                made = [make(*operands) for _ in range(copies)]
                made[0]()
        except (AttributeError, RuntimeError):
            continue
        calls[make.__name__] = lambda made=made: [call() for call in made]
    return calls


def check(layer, x):
    if not Reference(x, layer.weight.clone(), layer.bias, is_quantized=True).accepts(layer(x)):
        raise SystemExit(f"int8 is wrong for {tuple(layer.weight.shape)} at {len(x)} rows")


def compare(shape, sparsity, rows, working_set=None):
    weight = common.pruned(shape, sparsity)
    make = functools.partial(common.sparse_layer, weight, quantize="int8", working_set=working_set)
    layers, x = [make()], common.inputs(weight, rows)
    layers += [make() for _ in range((working_set or 0) // layers[0].nbytes)]
    layer = layers[0]
    check(layer, x)
    libraries = library_calls(weight, x, len(layers))
    calls = libraries | common.dense_calls(weight, x, len(layers))
    times = common.race(calls | {"ours": lambda: [each(x) for each in layers]}, rounds=15)
    return {
        "over best int8": min(times[name] for name in libraries) / times["ours"],
        "over best float32": common.best_dense(times) / times["ours"],
        "bytes a weight": layer.nbytes / weight.numel(),
        "backend": layer.plan(rows).backend,
    }


def main() -> None:
    results = []
    for sparsity in SPARSITIES:
        each = [compare(shape, sparsity, rows) for shape, rows in MANY]
        backends = " ".join(sorted({one.pop("backend") for one in each}))
        means = {name: geometric_mean(one[name] for one in each) for name in each[0]}
        results.append({"zeros": sparsity, "rows": "many", **means, "backend": backends})
        for rows in FEW_ROWS:
            few = compare(FEW_SHAPE, sparsity, rows, PAST_CACHE)
            results.append({"zeros": sparsity, "rows": rows, **few})
    common.publish("int8_layers", results)


if __name__ == "__main__":
    main()
