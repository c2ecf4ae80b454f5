"""Few rows from memory and many from cache, in each dtype, against the machine's two ceilings.

    python experiments/roofline.py [--dtype float32]

The ceilings are measured in the same races: read bandwidth by the faster of a sum and a dense
one-row product over 256 MB, and arithmetic by a large dense product.
"""

import argparse
import functools

import common
import torch
from matplotlib.figure import Figure

PAST_CACHE = 128 << 20
CASES = [((4096, 4096), (1, 4, 16), PAST_CACHE), ((3072, 768), (128,), None)]
SPARSITIES = [0.0, 0.5, "2:4", 0.7, 0.9]


@functools.cache
def ceilings() -> dict[str, common.Call]:
    large, square = torch.ones(16384, 4096), torch.ones(768, 768)
    return {
        "sum": large.sum,
        "stream": lambda: large @ large[0],
        "square": lambda: square @ square,
    }


def measure(shape, sparsity, dtype, counts, working_set):
    weight = common.pruned(shape, sparsity, dtype)
    layers = [common.sparse_layer(weight, working_set=working_set)]
    while working_set and len(layers) * layers[0].nbytes <= working_set:
        layers.append(common.sparse_layer(weight, working_set=working_set))
    dense_copies = working_set // weight.nbytes + 1 if working_set else 1
    nnz = int(weight.count_nonzero())
    layout_bytes = functools.cache(lambda name: common.sparse_layer(weight, backend=name).nbytes)
    for rows in counts:
        x, backend = common.inputs(weight, rows), layers[0].plan(rows).backend
        common.check(layers[-1](x), x, weight, backend)
        calls = common.dense_calls(weight, x, dense_copies)
        ours = {"ours": lambda x=x: [layer(x) for layer in layers]}
        times = common.race(calls | ceilings() | ours, rounds=11, slot=0.001)
        seconds = times["ours"] / len(layers)
        bandwidth = (256 << 20) / min(times["sum"], times["stream"])
        read = layout_bytes(backend)
        yield {
            "dtype": str(dtype).removeprefix("torch."),
            "sparsity": sparsity,
            "rows": rows,
            "over F.linear": times["F.linear"] / dense_copies / seconds,
            "over best dense": common.best_dense(times) / dense_copies / seconds,
            "backend": backend,
            "bytes held": layers[0].nbytes / weight.nbytes,
            "share of bandwidth": read / seconds / bandwidth,
            "flop per byte": 2 * nnz * rows / read,
            "Gflop/s": 2 * nnz * rows / seconds / 1e9,
            "bandwidth GB/s": bandwidth / 1e9,
            "dense Gflop/s": 2 * 768**3 / times["square"] / 1e9,
        }


def plot(results) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    bandwidth, peak = (
        torch.tensor([r[key] for r in results]).median().item()
        for key in ("bandwidth GB/s", "dense Gflop/s")
    )
    axes.plot(
        [0.2, peak / bandwidth, 200],
        [0.2 * bandwidth, peak, peak],
        color="black",
        label="memory, then dense arithmetic",
    )
    for colour, sparsity in enumerate(SPARSITIES):
        points = [(r["flop per byte"], r["Gflop/s"]) for r in results if r["sparsity"] == sparsity]
        label = sparsity if isinstance(sparsity, str) else f"{sparsity:.0%} zeros"
        axes.scatter(*zip(*points, strict=True), color=f"C{colour}", label=label, s=18)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="useful flop for each byte of weight read",
        ylabel="useful Gflop/s",
    )
    axes.set_title("1, 4, 16 and 128 rows, in each dtype")
    axes.legend()
    figure.savefig(common.result_path("roofline", ".png"), dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16", "float16"])
    results = [
        result
        for dtype in parser.parse_args().dtype
        for sparsity in SPARSITIES
        for shape, counts, working_set in CASES
        for result in measure(shape, sparsity, getattr(torch, dtype), counts, working_set)
    ]
    common.publish("roofline", results)
    plot(results)


if __name__ == "__main__":
    main()
