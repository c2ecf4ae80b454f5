"""Counts of work that several backends have in common."""

import bisect
import math

from .contract import Problem, Work

MAPPED = 32 << 20  # bytes from which malloc takes new pages from the system each time
KNOTS = (1, 2, 4, 8, 16, 32, 64, 256)  # from there on, a product costs the same
GPU_KNOTS = (1, 16, 64, 256, 1024, 4096)
SATURATING_THREADS = 8  # about this many cores use up a socket's memory bandwidth
RAMP = 1 << 19  # multiply-adds below which a library does not yet use its threads well
DEVICE_KINDS = ("device_call",)  # of `gpu_work`: those that 0.2.0 did not count


def traffic(problem: Problem, size: float, threads: float, passes: int = 1) -> Work:
    """Count the bytes read from each level of cache, for `passes` over `size` bytes of weights.

    Passes after the first find whatever fits still in cache.
    """
    caches = problem.cpu.caches
    near, far = caches.l2 * threads, caches.l2 * threads + caches.l3
    footprint = max(size, problem.working_set)
    past_l2 = beyond(footprint, near) + (passes - 1) * beyond(size, near)
    past_l3 = beyond(footprint, far) + (passes - 1) * beyond(size, far)
    return {
        # The other weights push the code out of L2 too, whichever layout this one has.
        "cold_call": beyond(problem.working_set - problem.dense_bytes, near),
        "bytes_from_l2": size * (passes - past_l2) / threads,
        "bytes_from_l3": size * (past_l2 - past_l3) / threads,
        "bytes_from_memory": size * past_l3 / min(threads, SATURATING_THREADS),
    }


def beyond(size: float, capacity: float) -> float:
    """The share of reads that miss a cache: none at half its capacity, and all from twice."""
    if size * 2 <= capacity:
        return 0.0
    return 1.0 if size >= capacity * 2 else 0.5 + math.log(size / capacity, 4)


def library_work(problem: Problem, rows: int, entries: int, size: int) -> Work:
    """Count a library's work, which we cannot see into, as multiply-adds priced by row count."""
    if problem.gpu:
        return gpu_work(problem, rows, entries, size)
    n_out, n_in = problem.structure.shape
    products, threads = entries * rows, problem.threads
    return {
        "call": 1.0,
        "ramp": min(products, RAMP),
        "inputs": rows * n_in / threads,
        "outputs": rows * n_out / threads,
        **traffic(problem, size, threads),
        **by_rows(products / threads, rows, KNOTS),
    }


def gpu_work(problem: Problem, rows: int, entries: int, size: int) -> Work:
    """Count a product's work on a GPU.

    The weight is taken to come from memory. A model that fits in L2 is bound by the host anyway.
    """
    n_out, n_in = problem.structure.shape
    return {
        "host_call": 1.0,
        "device_call": 1.0,
        "depth": n_in,  # a product too small to fill the GPU takes as long as one of its sums
        "inputs": rows * n_in,
        "outputs": rows * n_out,
        "bytes_from_memory": size,
        **by_rows(entries * rows, rows, GPU_KNOTS),
    }


def by_rows(products: float, rows: int, knots: tuple[int, ...]) -> Work:
    """Share the products between the two nearest knots, so that their price is interpolated."""
    above = bisect.bisect_right(knots, rows)
    low = knots[above - 1]
    if above == len(knots) or rows == low:
        return {f"products_at_{low}_rows": products}
    share = math.log(rows / low, knots[above] / low)
    return {
        f"products_at_{low}_rows": products * (1 - share),
        f"products_at_{knots[above]}_rows": products * share,
    }


def fresh_pages(size: int) -> int:
    """How many of a new tensor's bytes the system must first clear."""
    return size if size >= MAPPED else 0
