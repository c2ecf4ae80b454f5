"""The gradient of a layer's weight at its non-zeros alone, for `keep_pattern`."""

import torch
from torch import Tensor

from ...backends.contract import Problem, Work
from ...backends.counting import fresh_pages
from ...backends.source import runtime
from ...kernels.cpu.csr import layout as csr
from ...kernels.cpu.frame.blocks import ceil_div
from ...weights.matrix import raw_bits
from ...weights.memory import zeroed
from ...weights.numerics import summed
from . import compute
from .pattern import Pattern

LEAST_BATCH, LARGEST_BATCH = 64, 512


def at_entries(pattern: Pattern, x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    """`grad.T @ x` as a dense matrix that is zero but at a private CSR pattern's entries."""
    sums, batch = zeroed(pattern.indices.shape, summed(x.dtype)), _batch(problem)
    for first in range(0, len(x), batch):
        rows = slice(first, first + batch)
        compute.add_sampled(pattern, grad[rows].T, x[rows].T, sums)
    dense = zeroed(pattern.shape, x.dtype)
    offsets, columns = pattern.offsets.to(torch.int64).numpy(), pattern.indices.numpy()
    entries = csr.Csr(*pattern.shape, offsets, columns, raw_bits(sums.to(x.dtype)))
    csr.unpack(entries, raw_bits(dense), runtime())
    return dense


def work(problem: Problem, rows: int) -> Work:
    (n_out, n_in), nnz = problem.structure.shape, problem.structure.nnz
    batches, itemsize = ceil_div(rows, _batch(problem)), summed(problem.dtype).itemsize
    vectors, rest = divmod(rows * itemsize, problem.cpu.target.vector_bytes)
    counts = {
        "entries": nnz * batches,
        "products": nnz * (vectors + bool(rest) if vectors else rows),
        "transposes": (n_in + n_out) * rows * itemsize,
        "weights": problem.dense_bytes + fresh_pages(problem.dense_bytes),
    }
    return {"call": batches} | {kind: count / problem.threads for kind, count in counts.items()}


def _batch(problem: Problem) -> int:
    """How many rows of x to take at once, so that they stay in L2."""
    row_bytes = max(problem.structure.shape[1], 1) * summed(problem.dtype).itemsize
    fitting = problem.cpu.caches.l2 // 2 // row_bytes // LEAST_BATCH * LEAST_BATCH
    return min(max(fitting, LEAST_BATCH), LARGEST_BATCH)
