"""One row on the lists layout: each lane sums one weight row, and looks its inputs up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .lists import TALLEST, Lists, index_type, lists_record
from .operands import Call, Unit, clear, load_rows, store_slab
from .product import Tiling, product_kernel
from .simd import Simd
from .slabs import GROUP
from .target import Precision, Target
from .trace import Pointer, Value, Variable, span

BATCH = 4  # later rows of a batch find the slab in cache
AHEAD = 1024  # slots to prefetch ahead


def tiling(depth: int, in_registers: bool) -> Tiling:
    """A step of x can be kept `in_registers` at a depth of 32, 64 or 128."""
    settings = (index_type(depth), depth if in_registers else None)
    return Tiling(lookup, settings, 1, BATCH, 0, None, TALLEST, 0)


def lookup(
    target: Target, precision: Precision, index: np.dtype, window: int | None
) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    lanes = simd.lanes

    def sum_tile(weight: Lists, tile: Value, x: Pointer, sums: Pointer) -> None:
        find, slot = simd.lookup(x, window), Variable(weight.starts[tile])
        for group in span(weight.groups[tile], weight.groups[tile + 1]):
            rows, counts = weight.rows + group * GROUP, weight.counts + group * GROUP
            rows.prefetch(AHEAD // 2)
            counts.prefetch(AHEAD // 2)
            totals = [Variable(simd.zero) for _ in range(GROUP // lanes)]
            end = slot + counts[0] * GROUP
            for i in span(slot, end, GROUP):
                values, columns = weight.values + i, weight.columns + i
                (values + AHEAD).prefetch(size=GROUP * precision.itemsize)
                (columns + AHEAD).prefetch()
                for v, total in enumerate(totals):
                    total += simd.load(values + v * lanes) * find(columns + v * lanes)
            slot.set(end)
            for r in range(GROUP):
                own = sums + rows[r]
                simd.store(own, simd.load(own, 1) + simd.lane(totals[r // lanes], r % lanes))

    def multiply(simd: Simd, call: Call, weight: Lists, unit: Unit) -> None:
        for slab in span(unit.first_slab, unit.end_slab):
            for row in span(0, unit.rows):
                clear(simd, unit.sums, weight.first_rows[slab + 1] - weight.first_rows[slab])
                for step in span(0, weight.steps):
                    x = unit.inputs + row * unit.line + step * weight.depth
                    sum_tile(weight, slab * weight.steps + step, x, unit.sums)
                store_slab(simd, call, weight, slab, unit.first_row + row, unit.sums)

    return product_kernel(simd, lists_record(precision.stored, index), 1, load_rows, multiply)
