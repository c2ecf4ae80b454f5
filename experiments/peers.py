"""Many rows in float32: sparsekit against every peer, in one run.

    python experiments/peers.py [--deepsparse PYTHON]

PYTHON is the interpreter of an environment that has `deepsparse==1.8.0` and `numpy<2`.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import common
import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sparsekit.host.timing import summarise

CASES = [((3072, 1024), 3072), ((3072, 768), 128), ((2048, 512), 512)]
SPARSITIES = [0.0, 0.5, "2:4", 0.7, 0.9, 0.95]
SETTLE = 0.03  # seconds for one side's threads to stop spinning before the other's turn


class DeepSparse:
    def __init__(self, python: str) -> None:
        command = [
            python,
            Path(__file__).with_name("deepsparse_peer.py"),
            str(torch.get_num_threads()),
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def _ask(self, command: str) -> float:
        print(command, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def time_over(self, ours: common.Call, weight: Tensor, x: Tensor) -> float:
        """Its time over ours, taking turns. It times itself, so the pipe is not counted."""
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := f"{folder}/case.npz", x=x, weight=weight, bias=common.bias_for(weight))
            self._ask(f"load {path}")
            common.check(np.load(f"{path}.npy"), x, weight, "DeepSparse")
        samples = []
        for _ in range(7):
            time.sleep(SETTLE)
            ours()
            start, calls = time.perf_counter(), 0
            while time.perf_counter() - start < 0.01:
                ours()
                calls += 1
            own = (time.perf_counter() - start) / calls
            time.sleep(SETTLE)
            samples.append([own, self._ask("run")])
        own, theirs = summarise(np.array(samples))
        return theirs.seconds / own.seconds


def speedups(weight: Tensor, rows: int, deepsparse: DeepSparse | None) -> dict[str, float]:
    """Over the best dense."""
    x, bias, layer = (
        common.inputs(weight, rows),
        common.bias_for(weight),
        common.sparse_layer(weight),
    )
    calls = common.dense_calls(weight, x) | {"sparsekit": lambda: layer(x)}
    common.check(layer(x), x, weight, "sparsekit")
    times = common.race(calls, rounds=9)
    found = {name: common.best_dense(times) / seconds for name, seconds in times.items()}
    # The CSR libraries are far behind and slow to time, so they get a short race of their own.
    torch_csr, csr = (
        common.sparse_layer(weight, backend="torch_csr"),
        scipy.sparse.csr_array(weight.numpy()),
    )
    few = x[:512]
    slow = {
        "torch CSR": lambda: torch_csr(few),
        "scipy": lambda: (csr @ few.numpy().T).T + bias.numpy(),
    }
    for name, call in slow.items():
        common.check(call(), few, weight, name)
    times = common.race(common.dense_calls(weight, few) | slow, rounds=3)
    found |= {name: common.best_dense(times) / times[name] for name in slow}
    if deepsparse is not None:
        found["DeepSparse"] = found["sparsekit"] / deepsparse.time_over(
            calls["sparsekit"], weight, x
        )
    return found | {"bytes": layer.nbytes / weight.nbytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepsparse", metavar="PYTHON")
    python = parser.parse_args().deepsparse
    deepsparse, results = python and DeepSparse(python), []
    for sparsity in SPARSITIES:
        found = [
            speedups(common.pruned(shape, sparsity), rows, deepsparse) for shape, rows in CASES
        ]
        mean = {name: geometric_mean(each[name] for each in found) for name in found[0]}
        labels = [f"{shape[0]}x{shape[1]}, {rows} rows" for shape, rows in CASES] + [
            "geometric mean"
        ]
        results += [
            {"sparsity": sparsity, "case": label, **each}
            for label, each in zip(labels, [*found, mean], strict=True)
        ]
    common.publish("peers", results)


if __name__ == "__main__":
    main()
