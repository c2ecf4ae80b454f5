"""Counts of work that several backends have in common."""

import bisect
import math

from .. import machine
from .contract import Problem, Work

KNOTS = (1, 2, 4, 8, 16, 32, 64, 256)  # from there on, a product costs the same
SATURATING_THREADS = 8  # about this many cores use up a socket's memory bandwidth
RAMP = 1 << 19  # multiply-adds below which a library does not yet use its threads well


def traffic(problem: Problem, size: float, threads: float, passes: int = 1) -> Work:
    """Where `size` bytes of weights are read from. Later passes find what fits still in cache."""
    caches = machine.caches()
    near, far = caches.l2 * threads, caches.l2 * threads + caches.l3
    footprint = max(size, problem.working_set)
    past_l2 = beyond(footprint, near) + (passes - 1) * beyond(size, near)
    past_l3 = beyond(footprint, far) + (passes - 1) * beyond(size, far)
    return {
        "cold_call": beyond(problem.working_set - size, near),  # the code has left L2 too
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
    """For code that we cannot see into: a price for each multiply-add, by row count.

    Between two of KNOTS the price is interpolated.
    """
    n_out, n_in = problem.structure.shape
    products, threads = entries * rows, problem.threads
    work = {
        "call": 1.0,
        "ramp": min(products, RAMP),
        "inputs": rows * n_in / threads,
        "outputs": rows * n_out / threads,
        **traffic(problem, size, threads),
    }
    above = bisect.bisect_right(KNOTS, rows)
    low, share = KNOTS[above - 1], 0.0
    if above < len(KNOTS) and rows > low:
        share = math.log(rows / low, KNOTS[above] / low)
        work[f"products_at_{KNOTS[above]}_rows"] = products * share / threads
    work[f"products_at_{low}_rows"] = products * (1 - share) / threads
    return work
