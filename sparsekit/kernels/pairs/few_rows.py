"""A few rows on the pairs layout: each lane sums one weight row, and picks one input of four."""

from collections.abc import Callable
from typing import Any

from ..frame.operands import Call, Unit, load_rows, store_slab
from ..frame.prefetching import prefetching_for
from ..frame.product import Stage, Tiling, product_kernel
from ..frame.slabs import GROUP
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Value, Variable, cases, span
from .layout import DEPTH, TILE, Pairs, pairs_record

BATCH = 8  # each row takes a vector register for its sum, and a general one for its address


def tiling() -> Tiling:
    return Tiling(recipe=pick, batch=BATCH, sums=GROUP)


def pick(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    return product_kernel(simd, pairs_record(precision.stored), 1, load_rows, stage(simd, BATCH))


def stage(simd: Simd, most_rows: int) -> Stage:
    """The code that multiplies a batch of `most_rows` or fewer by a block of slabs."""
    lanes, precision, fetch = simd.lanes, simd.precision, prefetching_for(simd.target)

    def sum_rows(weight: Pairs, unit: Unit, slab: Value, top: Value, rows: int) -> None:
        """Sum as many of the slab's rows as one vector holds."""
        chains = 2 if rows <= 4 else 1  # few rows need more sums to hide the latency
        totals = [[Variable(simd.zero) for _ in range(chains)] for _ in range(rows)]
        for step in span(0, weight.steps):
            tile = slab * weight.steps + step
            (weight.selectors + tile * GROUP).prefetch(fetch.ahead // 4, level=fetch.level)
            selectors = Variable(simd.load_words(weight.selectors + tile * GROUP + top))
            for four in span(0, DEPTH // 4):
                values = weight.values + tile * TILE + four * (2 * GROUP) + top
                values.prefetch(fetch.ahead, 2 * GROUP * precision.itemsize, fetch.level)
                pair = [(simd.load(values + j * GROUP), selectors >> 2 * j) for j in range(2)]
                x = unit.inputs + step * DEPTH + four * 4
                for row, own in enumerate(totals):
                    inputs = simd.splat_four(x + row * unit.line)
                    for j, (weights, choices) in enumerate(pair):
                        own[j % chains] += weights * simd.select(inputs, choices)
                selectors.set(selectors >> 4)
        for row, own in enumerate(totals):
            simd.store(unit.sums + row * GROUP + top, sum(own[1:], own[0]))

    def multiply(simd: Simd, call: Call, weight: Pairs, unit: Unit) -> None:
        for slab in span(unit.first_slab, unit.end_slab):
            for rows in cases(unit.rows, most_rows):
                for top in span(0, GROUP, lanes):
                    sum_rows(weight, unit, slab, top, rows)
            for row in span(0, unit.rows):
                store_slab(simd, call, weight, slab, unit.first_row + row, unit.sums + row * GROUP)

    return multiply
