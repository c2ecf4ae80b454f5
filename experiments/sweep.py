"""Every row count from 1 to 512 on one layer, to show where padding makes steps.

python experiments/sweep.py
"""

import common
from matplotlib.figure import Figure

SHAPE, SPARSITY, MOST = (3072, 768), 0.7, 512
RUN = 8  # row counts in one race


def measure():
    weight = common.pruned(SHAPE, SPARSITY)
    layer, x = common.sparse_layer(weight), common.inputs(weight, MOST)
    # Each race also has the last row count of the one before, so every step is a ratio within one.
    for first in range(1, MOST + 1, RUN):
        counts = range(max(first - 1, 1), first + RUN)
        calls = {rows: lambda part=x[:rows]: layer(part) for rows in counts}
        dense = common.dense_calls(weight, x[:first])
        common.check(calls[first](), x[:first], weight, "sparsekit")
        times = common.race(calls | dense, rounds=15 if first < 200 else 5, slot=0.002)
        for rows in range(first, first + RUN):
            sampled = rows == first
            yield {
                "rows": rows,
                "backend": layer.plan(rows).backend,
                "us": times[rows] * 1e6,
                "over one row fewer": times[rows] / times.get(rows - 1, times[rows]),
                "F.linear us": times["F.linear"] * 1e6 if sampled else None,
                "best dense us": common.best_dense({name: times[name] for name in dense}) * 1e6
                if sampled
                else None,
            }


def plot(results) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    times, steps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for key, label in [
        ("F.linear us", "F.linear"),
        ("best dense us", "best dense"),
        ("us", "sparsekit"),
    ]:
        times.plot(
            *zip(*((r["rows"], r[key] / 1e3) for r in results if r[key]), strict=True), label=label
        )
    times.set(ylabel="ms", title="{}x{}, {:.0%} zeros, float32".format(*SHAPE, SPARSITY))
    times.legend()
    steps.plot(
        [r["rows"] for r in results], [r["over one row fewer"] for r in results], ".", color="C2"
    )
    steps.axhline(1.15, color="grey", linewidth=0.6)
    steps.set(xlabel="rows", ylabel="time over one row fewer")
    figure.savefig(common.result_path("sweep", ".png"), dpi=100)


def main() -> None:
    results = list(measure())
    common.publish("sweep", results, show=False)
    plot(results)
    steps = sorted((r["over one row fewer"], r["rows"]) for r in results if r["rows"] > 16)
    print("largest steps up:", ", ".join(f"{step:.2f}x at {rows}" for step, rows in steps[:-9:-1]))
    print("largest steps down:", ", ".join(f"{step:.2f}x at {rows}" for step, rows in steps[:4]))


if __name__ == "__main__":
    main()
