"""`a @ b` with a float32 sparse matrix on a GPU, over torch's CSR: prepared, raw and revalued.

    python experiments/gpu_matrices.py

Times are wall times of whole calls. The baseline is the faster of torch's product on 32-bit and on
64-bit indices, and at one column it is given a vector.
"""

import warnings

import common
import torch

import sparsekit as sk
from sparsekit.host import devices
from sparsekit.host.timing import Timer
from sparsekit.weights import synthetic

MATRICES = {
    "graph, 170k nodes": lambda: synthetic.graph(170_000, 2_400_000, 0.5),
    "graph, 1M nodes": lambda: synthetic.graph(1_000_000, 16_000_000, 0.5),
    "band, 2M rows": lambda: synthetic.banded(2_000_000, 5),
}
COLUMNS = [1, 4, 16, 32, 64, 100, 128, 256]


def measure(name, matrix, device):
    offsets, columns, values = (
        torch.from_numpy(each).to(device) for each in (matrix.indptr, matrix.indices, matrix.data)
    )
    narrow, wide = (
        torch.sparse_csr_tensor(offsets.to(kind), columns.to(kind), values, matrix.shape)
        for kind in (torch.int32, torch.int64)
    )
    packed = sk.prepare(narrow, rows=COLUMNS)
    for count in COLUMNS:
        b = torch.randn(matrix.shape[1], count, device=device).squeeze(1)
        calls = {
            "narrow": lambda b=b: narrow @ b,
            "wide": lambda b=b: wide @ b,
            "prepared": lambda b=b: packed @ b,
            "raw": lambda b=b: sk.matmul(narrow, b),
            "revalued": lambda b=b: packed.with_values(values) @ b,
        }
        expected = wide @ b
        if any((call() - expected).norm() > 1e-5 * expected.norm() for call in calls.values()):
            raise SystemExit(f"a result is wrong for {name} at {count} columns")
        times = {n: t.seconds for n, t in Timer(5, 0.004, 0).on(device).race(calls).items()}
        torchs = min(times.pop("narrow"), times.pop("wide"))
        case = {"matrix": name, "columns": count, "backend": packed.plan(count).backend}
        yield case | {"torch_us": torchs * 1e6} | {way: torchs / t for way, t in times.items()}


def main():
    warnings.filterwarnings("ignore", "Sparse")
    device = devices.checked("cuda")
    results = [row for name, make in MATRICES.items() for row in measure(name, make(), device)]
    common.publish_for_a_gpu("gpu_matrices", results)


if __name__ == "__main__":
    main()
