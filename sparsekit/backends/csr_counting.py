"""The work of a product on a CSR matrix's own arrays, in our kernels or in a library's."""

import math

from ..kernels.cpu.frame.blocks import ceil_div
from ..kernels.cpu.jit.tracer import CACHE_LINE
from ..weights.spread import NEIGHBOURS, Reuse
from .contract import Problem, Work
from .counting import by_rows, fresh_pages, traffic

# Names in a profile: of two libraries' `W @ b`, and of a weight's gradient at its entries.
TORCH_MATMUL, SCIPY = "torch_csr_matmul", "scipy"
SAMPLING = "sampling"
GPU_COLUMNS = (1, 2, 4, 16, 64, 256)  # between which a product's price is interpolated
SECTOR = 32  # bytes: the least that a GPU fetches
NEAR = 256  # neighbourhoods: a CPU's prefetchers follow columns that stay within so few


def csr_bytes(problem: Problem) -> int:
    structure = problem.structure
    return structure.nnz * (problem.format.value_bytes + 4) + (structure.shape[0] + 1) * 4


def csr_work(problem: Problem, columns: int, threads: int) -> Work:
    """Count `W @ b` on this many threads. Each entry fetches a row of b, from wherever that is."""
    (n_out, n_in), nnz = problem.structure.shape, problem.structure.nnz
    caches, itemsize = problem.cpu.caches, max(problem.dtype.itemsize, 4)
    row_bytes = columns * itemsize
    lines = (row_bytes + CACHE_LINE - math.gcd(row_bytes, CACHE_LINE)) / CACHE_LINE  # on average
    prefix = "lone_" if columns == 1 else ""
    counts = {
        f"{prefix}entries": nnz,
        f"{prefix}weight_rows": n_out,
        f"{prefix}uneven_rows": n_out * problem.spread.length_changes,
    }
    levels = {"l2": caches.l1, "l3": caches.l2, "shared_l3": caches.l3 // 4, "memory": caches.l3}
    for level, size in levels.items():  # others use L3 too, so misses start before it is full
        misses = nnz * _misses(problem, row_bytes, size)
        counts[f"{prefix}fetches_from_{level}"] = misses
        if columns > 1:
            counts[f"lines_from_{level}"] = misses * lines
    if columns > 1:
        vectors = ceil_div(row_bytes, problem.cpu.target.vector_bytes)
        counts |= {"products": nnz * vectors, "outputs": n_out * vectors}
    if itemsize > problem.dtype.itemsize:
        counts["outputs"] = counts.get("outputs", 0) + (n_in + n_out) * columns / 4  # conversions
    counts["fresh_bytes"] = fresh_pages(n_out * row_bytes)
    streamed = csr_bytes(problem) + (n_out + min(n_in, nnz)) * row_bytes
    work = {kind: count / threads for kind, count in counts.items()}
    return work | traffic(problem, streamed, threads) | {"call": 1.0, "launch": float(threads > 1)}


def _misses(problem: Problem, row_bytes: int, cache: int) -> float:
    """The share of entries whose row of b is not in a cache, nor on its way there."""
    n_in, spread = problem.structure.shape[1], problem.spread
    if spread.columns is None or spread.neighbourhoods is None:  # at random
        return max(1 - cache / max(n_in * row_bytes, 1), 0.0)
    if row_bytes < CACHE_LINE:
        return spread.neighbourhoods.misses(cache / (row_bytes * NEIGHBOURS))
    return spread.columns.misses(cache / row_bytes) * _scattered(spread.neighbourhoods)


def _scattered(neighbourhoods: Reuse) -> float:
    """One for columns at random, and near zero for a band."""
    at_random = 1 - NEAR / neighbourhoods.total
    return min(neighbourhoods.misses(NEAR) / at_random, 1.0) if at_random > 0 else 1.0


def gpu_csr_work(problem: Problem, columns: int, computed: int) -> Work:
    """Count `W @ b` on a GPU, by a kernel that computes so many columns, padding included."""
    (n_out, n_in), nnz = problem.structure.shape, problem.structure.nnz
    row_bytes, l2 = max(4 * columns, SECTOR), problem.gpu.l2 if problem.gpu else 0
    reuse, capacity = problem.spread.columns, l2 / 2 / (4 * columns)
    misses = reuse.misses(capacity) if reuse else max(1 - capacity / max(n_in, 1), 0)
    return {
        "host_call": 1.0,
        "device_call": 1.0,
        "weight_rows": n_out,
        "outputs": n_out * computed,
        "bytes_from_memory": csr_bytes(problem) + 4 * columns * n_out + nnz * misses * row_bytes,
        **by_rows(nnz * computed, computed, GPU_COLUMNS),
    }
