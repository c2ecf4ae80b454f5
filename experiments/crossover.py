"""Speed-up against sparsity for one layer, beside dense, dense int8 and torch CSR.

    python experiments/crossover.py

Layers have default options. With one row, enough of them take turns that their weights come from
memory. Dense int8 is the faster of torch's two products; oneDNN's is handed x already rounded.
"""

import warnings

import common
import int8_layers
import torch

from sparsekit.report import curves
from sparsekit.report.environment import environment

SPARSITIES = (0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
CASES = {
    "1 row, 5632×2048, from memory": ((5632, 2048), 1, int8_layers.PAST_CACHE),
    "128 rows, 3072×768": ((3072, 768), 128, None),
}


def by_torch_csr(weight, x, copies):
    with warnings.catch_warnings(action="ignore"):
        made = weight.to_sparse_csr()
        parts = made.crow_indices().int(), made.col_indices().int(), made.values()
        own = [torch.sparse_csr_tensor(*map(torch.clone, parts), made.shape) for _ in range(copies)]
    bias = common.bias_for(weight)
    if len(x) == 1:
        return lambda: [torch.addmv(bias, each, x[0]) for each in own]
    return lambda: [torch.addmm(bias[:, None], each, x.T.contiguous()).T for each in own]


def speedups(shape, rows, working_set, sparsity):
    weight = common.pruned(shape, sparsity)
    x = common.inputs(weight, rows)

    def ours(**options):
        layers = [common.sparse_layer(weight, working_set=working_set, **options)]
        while len(layers) * layers[0].nbytes < (working_set or 0):
            layers.append(common.sparse_layer(weight, working_set=working_set, **options))
        return layers

    floats, rounded = ours(), ours(quantize="int8")
    common.check(floats[0](x), x, weight, "sparsekit")
    int8_layers.check(rounded[0], x)
    few, many = len(floats), 1 + (working_set or 0) // weight.numel()
    libraries = int8_layers.library_calls(weight, x, many)
    calls = common.dense_calls(weight, x, few) | libraries
    calls[curves.TORCH_CSR] = by_torch_csr(weight, x, few)
    calls[curves.OURS] = lambda: [each(x) for each in floats]
    calls[curves.OURS_INT8] = lambda: [each(x) for each in rounded]
    copies = dict.fromkeys(libraries, many) | {curves.OURS_INT8: len(rounded)}
    times = {k: t / copies.get(k, few) for k, t in common.race(calls, rounds=21).items()}
    times[curves.DENSE_INT8] = min(times[name] for name in libraries)
    best = times[curves.BEST_DENSE] = common.best_dense(times)
    return {label: best / times[label] for label in curves.LABELS}


def main() -> None:
    results, panels = [], {}
    for name, case in CASES.items():
        found = [speedups(*case, sparsity) for sparsity in SPARSITIES]
        panels[name] = {label: [each[label] for each in found] for label in curves.LABELS}
        results += [
            {"rows": case[1], "zeros": zeros, **each}
            for zeros, each in zip(SPARSITIES, found, strict=True)
        ]
    common.publish("crossover", results)
    machine = environment()["machine"]
    title = f"One float32 layer, measured on {machine['threads']} cores of an {machine['cpu']}"
    curves.draw([panels], SPARSITIES, title, common.result_path("crossover", ".png"))


if __name__ == "__main__":
    main()
